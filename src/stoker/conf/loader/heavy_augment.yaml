# Costly transforms or uncached photos: 6 workers, 4 batches ahead each.
defaults: [auto]
prefer:
  num_workers: 6
  prefetch_factor: 4
