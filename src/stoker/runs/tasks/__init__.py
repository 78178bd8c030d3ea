"""One file for each task. Training is the project's own task."""
