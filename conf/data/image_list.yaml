# @package _global_
# Your own images, listed with their labels in a CSV file or another table: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

data:
  _target_: stoker_project.data.images.image_list

loader:
  batch_size: 32
