# The same on every OS: threads, or else at most three spawned, persistent workers in all.
defaults: [auto]
prefer:
  max_processes: 3
  start_method: spawn
