# @package _global_
# Images with no labels, in two views each. experiment=contrastive trains on them.
defaults:
  - _recipe_images
  - override /module: recipe_contrastive
  - override /augment: simclr

data:
  _target_: stoker_project.recipes.contrastive.ContrastiveData
  image_size: 32
