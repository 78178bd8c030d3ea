"""One file a task, to read and to copy: its data module, its network, and its module."""
