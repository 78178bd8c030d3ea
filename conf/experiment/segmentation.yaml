# @package _global_
# Semantic segmentation on the images and masks in data.root=PATH.
defaults:
  - override /data: recipe_segmentation

loader:
  batch_size: 8

optim:
  lr: ${if_hub:${model.name},0.0002,0.002} # A Hugging Face model needs a lower learning rate.

trainer:
  max_epochs: 16
