# @package _global_
# Run a few steps on the CPU without workers, so that breakpoints work and NaNs are traced.
defaults:
  - default@trainer
  - override /loader: single

trainer:
  accelerator: cpu
  precision: 32-true
  max_steps: 4
  limit_val_batches: 2
  limit_test_batches: 2
  detect_anomaly: true
  log_every_n_steps: 1
