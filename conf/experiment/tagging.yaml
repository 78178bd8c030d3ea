# @package _global_
# Learn a tag for every word of the sentences in data.root=PATH.
defaults:
  - override /data: recipe_tagging

loader:
  batch_size: 16

optim:
  lr: 0.0001

trainer:
  max_epochs: 3
