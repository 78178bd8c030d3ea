# For a machine with little RAM: up to 8 workers that each prefetch 1 batch, with the cache on disk.
defaults: [auto]
prefer:
  num_workers: 8
  prefetch_factor: 1
  cache: disk
