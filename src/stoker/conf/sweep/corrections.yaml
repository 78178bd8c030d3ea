# @package _global_
# Compare the corrections for imbalanced classes, with two seeds each.
hydra:
  sweeper:
    params:
      correction: none,weighted,sqrt,deferred,logit_adjusted
      seed: 0,1
