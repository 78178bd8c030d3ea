# @package _global_
# An example of regression with a custom Dataset, LightningModule, loss and metric.
defaults:
  - override /data: projectiles
  - override /module: regressor

optim:
  lr: 0.01
  weight_decay: 0.0
