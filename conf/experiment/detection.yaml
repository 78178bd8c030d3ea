# @package _global_
# A box and a class for every object, from data.root=PATH.
defaults:
  - override /data: recipe_detection

loader:
  batch_size: 4

optim:
  lr: 0.001

trainer:
  max_epochs: 12
