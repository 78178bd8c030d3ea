# No workers: the baseline for debugging, where breakpoints and tracebacks just work.
defaults: [auto]
prefer:
  num_workers: 0
