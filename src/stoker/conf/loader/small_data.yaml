# Data that fits in RAM: 4 workers, 2 batches ahead each, the cache held in memory.
defaults: [auto]
prefer:
  num_workers: 4
  cache: memory
