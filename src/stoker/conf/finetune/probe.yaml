# @package _global_
# A linear probe: cache the frozen network's features, and train the last layer on them. It is fast.
defaults:
  - override /optim: adamw

finetune:
  _target_: stoker.training.Probe
