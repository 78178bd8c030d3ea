# @package _global_
# Class weights: weight the loss by the inverse of each class's size.
defaults:
  - override /sampler: shuffle

module:
  class_weighting: 1.0
