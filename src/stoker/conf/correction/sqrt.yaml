# @package _global_
# Sample each class in proportion to the square root of its size.
defaults:
  - override /sampler: sqrt
