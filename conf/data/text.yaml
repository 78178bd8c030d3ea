# @package _global_
# Text classification on a table or on class folders: data.root=PATH.
defaults:
  - _text
  - override /model: transformer
  - override /augment: null

loader:
  batch_size: 32

trainer:
  max_epochs: 4
