# @package _global_
# Object detection on the images and boxes in data.root=PATH.
defaults:
  - override /data: recipe_detection

loader:
  batch_size: 4

optim:
  lr: ${if_hub:${model.name},0.00005,0.001} # A Hugging Face detector needs a lower learning rate.

trainer:
  max_epochs: 12
