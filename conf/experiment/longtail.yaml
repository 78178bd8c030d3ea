# @package _global_
# CIFAR-10-LT with deferred balancing, which did best of the corrections: see docs/longtail.md.
defaults:
  - override /data: longtail
  - override /correction: deferred

data:
  imbalance: 100
