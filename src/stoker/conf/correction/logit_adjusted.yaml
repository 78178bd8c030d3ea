# @package _global_
# Logit adjustment: add each class's log frequency to its logit during training.
defaults:
  - override /sampler: shuffle

module:
  logit_adjustment: 1.0
