# @package _global_
# Your own images, listed as lines of `path label` or in a CSV: data.root=FILE.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

data:
  _target_: stoker_project.data.images.image_list
  image_dir: null # Where the listed paths start. Looked for beside the list.
  label_column: null # A name, or a number from 0. Found from the file.
  encoding: null # UTF-8, or what a byte-order mark says.

loader:
  batch_size: 32
