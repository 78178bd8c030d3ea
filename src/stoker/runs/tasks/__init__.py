"""The built-in tasks, one per file. The training task is in the project's `train.py`."""
