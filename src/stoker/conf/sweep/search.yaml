# @package _global_
# Let Optuna search the ranges that you type, such as "optim.lr=interval(0.01,0.3)".
defaults:
  - override /hydra/sweeper: search
