# @package _global_
defaults:
  - override /callbacks: stop_once

loader:
  batch_size: 8

trainer:
  max_epochs: 2
  accelerator: cpu
  precision: 32-true
