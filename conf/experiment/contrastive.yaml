# @package _global_
# Learn from the images in data.root=PATH with no labels. The checkpoint can start a probe.
defaults:
  - override /data: recipe_contrastive
  - override /optim: adamw

loader:
  batch_size: 256

optim:
  lr: 0.004

trainer:
  max_epochs: 8
