# A machine short of RAM: up to 8 workers, 1 batch ahead each, the cache mapped from disk.
defaults: [auto]
prefer:
  num_workers: 8
  prefetch_factor: 1
  cache: disk
