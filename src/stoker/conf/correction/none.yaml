# @package _global_
# Plain training: the baseline.
defaults:
  - override /sampler: shuffle
