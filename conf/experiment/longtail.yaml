# @package _global_
# CIFAR-10-LT with deferred resampling, the best correction there: 68.1% balanced accuracy.
defaults:
  - override /data: longtail
  - override /correction: deferred

data:
  imbalance: 100
