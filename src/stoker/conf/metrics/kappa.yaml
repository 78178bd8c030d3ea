# @package module.metrics
# Quadratic weighted kappa, for ordinal classes such as grades.
kappa:
  _target_: torchmetrics.CohenKappa
  weights: quadratic
