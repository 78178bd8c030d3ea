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

optim:
  lr: 0.12

loader:
  batch_size: 256

trainer:
  max_epochs: 3
  check_val_every_n_epoch: ${.max_epochs} # The rate falls to zero, so the last epoch is the best.
