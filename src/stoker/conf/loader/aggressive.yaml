# For a fast GPU and many cores: 8 persistent workers that each prefetch 4 batches into pinned memory.
defaults: [auto]
prefer:
  num_workers: 8
  prefetch_factor: 4
