# @package _global_
# Draw every class equally often.
defaults:
  - override /sampler: weighted
