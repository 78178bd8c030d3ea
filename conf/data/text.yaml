# @package _global_
# Your own texts, in a table or in class folders: data.root=PATH.
defaults:
  - _text
  - override /model: transformer
  - override /augment: null

loader:
  batch_size: 32

trainer:
  max_epochs: 4
