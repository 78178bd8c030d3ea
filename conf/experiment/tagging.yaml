# @package _global_
# A tag for every word, from data.root=PATH.
defaults:
  - override /data: recipe_tagging

loader:
  batch_size: 16

optim:
  lr: 0.0001

trainer:
  max_epochs: 3
