# @package _global_
# Your own images, in one folder a class: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

loader:
  batch_size: 32
