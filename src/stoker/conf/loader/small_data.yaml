# For data that fits in RAM: 4 workers that each prefetch 2 batches, with the cache in memory.
defaults: [auto]
prefer:
  num_workers: 4
  cache: memory
