# @package _global_
# Hyperparameter search with Optuna, over ranges such as "optim.lr=interval(0.01,0.3)".
defaults:
  - override /hydra/sweeper: search
