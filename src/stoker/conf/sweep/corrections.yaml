# @package _global_
# The ways to correct for imbalanced classes, over two seeds.
hydra:
  sweeper:
    params:
      correction: none,weighted,sqrt,deferred,logit_adjusted
      seed: 0,1
