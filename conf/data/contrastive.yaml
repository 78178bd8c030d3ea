# @package _global_
# Images with no labels, in two views each. experiment=contrastive trains on them.
defaults:
  - _image_recipe
  - override /module: simclr
  - override /augment: views

data:
  _target_: stoker_project.recipes.contrastive.ContrastiveData
  image_size: 32
