# @package _global_
# Images without labels, each in two augmented views, for experiment=contrastive.
defaults:
  - _recipe_images
  - override /module: recipe_contrastive
  - override /augment: simclr

data:
  _target_: stoker_project.recipes.contrastive.ContrastiveData
  image_size: 32
