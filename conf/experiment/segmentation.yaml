# @package _global_
# A class for every pixel, from data.root=PATH.
defaults:
  - override /data: recipe_segmentation

loader:
  batch_size: 8

optim:
  lr: 0.002

trainer:
  max_epochs: 16
