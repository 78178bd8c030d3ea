"""One file a task. This is the last layer that sees the config."""
