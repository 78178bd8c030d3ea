# For Jupyter, and for scripts without a main guard: never starts a worker process.
defaults: [auto]
prefer:
  max_processes: 0
