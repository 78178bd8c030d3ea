# @package _global_
# CIFAR-10 on a GPU, aiming at 94%. Its result is not yet measured.
defaults:
  - override /data: cifar
  - override /model: cifar_resnet

model:
  width: 64

optim:
  lr: 0.4
  weight_decay: 0.0005

loader:
  batch_size: 512

trainer:
  max_epochs: 48

data:
  val_share: 0.02
  allow_sample: false
