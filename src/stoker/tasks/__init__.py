"""One file a task. The task that trains is the project's own."""
