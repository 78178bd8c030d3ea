# @package _global_
# Oversampling: sample every class equally often.
defaults:
  - override /sampler: weighted
