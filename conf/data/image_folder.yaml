# @package _global_
# Your own images, with one folder for each class: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

loader:
  batch_size: 32
