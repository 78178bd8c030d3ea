# @package _global_
# Any map-style Dataset: data.train._target_=my_module.MyDataset.
defaults:
  - _custom
  - override /model: mlp
  - override /augment: null
