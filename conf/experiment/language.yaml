# @package _global_
# Fine-tune a language model on the text in data.root=PATH.
defaults:
  - override /data: recipe_language

loader:
  batch_size: 8

optim:
  lr: 0.0002

trainer:
  max_epochs: 1
