# For debugging: no workers (num_workers=0), so breakpoints and tracebacks work.
defaults: [auto]
prefer:
  num_workers: 0
