# @package _global_
# A few steps on the CPU with no workers, so that breakpoints work and a NaN is traced.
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
