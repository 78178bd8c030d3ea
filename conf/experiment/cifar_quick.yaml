# @package _global_
# Reach the default run's CIFAR-10 accuracy in less time on a CPU.
defaults:
  - override /data: cifar
  - override /model: airbench
  - override /callbacks: progressive_resizing

tta: flip

augment:
  train:
    padding: 0 # In so few epochs, random shifts only slow down learning.

module:
  label_smoothing: 0.2

optim:
  lr: 0.12

loader:
  batch_size: 256

trainer:
  max_epochs: 3
  check_val_every_n_epoch: ${.max_epochs} # The learning rate decays to zero, so the last epoch is the best.
