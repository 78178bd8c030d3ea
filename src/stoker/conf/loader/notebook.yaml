# Never starts a process: for Jupyter, and for scripts with no main guard.
defaults: [auto]
prefer:
  max_processes: 0
