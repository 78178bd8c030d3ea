# A fast GPU with many cores: 8 persistent workers, 4 batches ahead each, pinned.
defaults: [auto]
prefer:
  num_workers: 8
  prefetch_factor: 4
