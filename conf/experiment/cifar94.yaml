# @package _global_
# A wider, longer cifar_quick with the data on the GPU. It aims at 94% accuracy, which is not measured.
defaults:
  - override /data: cifar
  - override /model: airbench

tta: flip

model:
  name: airbench94
  width: 64

augment:
  train:
    padding: 2

module:
  label_smoothing: 0.2

optim:
  lr: 0.2

loader:
  batch_size: 1000

trainer:
  max_epochs: 16
  benchmark: true

data:
  val_share: 0.02
  allow_sample: false
  cache: device
