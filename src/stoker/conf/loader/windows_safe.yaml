# For Windows and macOS, and the same on Linux: threads, or at most 3 spawned, persistent workers.
defaults: [auto]
prefer:
  max_processes: 3
  start_method: spawn
