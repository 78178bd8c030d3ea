# For slow transforms or uncached photos: 6 workers that each prefetch 4 batches.
defaults: [auto]
prefer:
  num_workers: 6
  prefetch_factor: 4
