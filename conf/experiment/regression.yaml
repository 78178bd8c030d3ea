# @package _global_
# Regression, with its own Dataset, LightningModule, loss and monitored metric.
defaults:
  - override /data: projectiles
  - override /module: regressor

optim:
  lr: 0.01
  weight_decay: 0.0
