# @package _global_
# Deferred resampling: balance the classes only in the last part of training.
defaults:
  - override /sampler: deferred
