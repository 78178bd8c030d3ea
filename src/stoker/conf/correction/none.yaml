# @package _global_
# No correction for class imbalance. This is the baseline.
defaults:
  - override /sampler: shuffle
