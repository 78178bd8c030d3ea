# @package _global_
# Draw evenly for the last part of training only.
defaults:
  - override /sampler: deferred
