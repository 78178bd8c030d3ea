# @package _global_
# Train with each class's log frequency added to its logit.
defaults:
  - override /sampler: shuffle

module:
  logit_adjustment: 1.0
