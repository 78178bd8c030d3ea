# @package _global_
# Weight the loss by the inverse of class size.
defaults:
  - override /sampler: shuffle

module:
  class_weighting: 1.0
