# @package _global_
# Compute the frozen network's features once, and train its last layer on those: for a laptop.
defaults:
  - override /optim: adamw

finetune:
  _target_: stoker.training.Probe
