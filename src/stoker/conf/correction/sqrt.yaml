# @package _global_
# Draw by the square root of class size.
defaults:
  - override /sampler: sqrt
