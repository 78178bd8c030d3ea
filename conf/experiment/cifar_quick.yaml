# @package _global_
# The default run's accuracy on CIFAR-10, in the least time on a CPU.
defaults:
  - override /data: cifar
  - override /model: airbench
  - override /callbacks: progressive_resizing

tta: flip

augment:
  train:
    padding: 0 # In so few epochs, shifts only slow the learning.

module:
  label_smoothing: 0.2

trainer:
  max_epochs: 3
