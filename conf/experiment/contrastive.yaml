# @package _global_
# Self-supervised pretraining on the images in data.root=PATH. Other runs can start from its checkpoint.
defaults:
  - override /data: recipe_contrastive
  - override /optim: adamw

loader:
  batch_size: 256

optim:
  lr: 0.004

trainer:
  max_epochs: 8
