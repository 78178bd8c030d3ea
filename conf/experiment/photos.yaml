# @package _global_
# Fine-tune a ResNet-50 on data.root=PATH, with mild crops. Its accuracy is not measured.
defaults:
  - override /callbacks: early_stopping
  - override /data: image_folder

model:
  name: resnet50.a1_in1k

augment:
  train:
    scale: [0.35, 1.0]
  color_jitter: 0.2

optim:
  lr: 0.0005

trainer:
  max_epochs: 15
