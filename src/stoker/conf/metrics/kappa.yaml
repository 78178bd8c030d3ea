# @package module.metrics
# Cohen's kappa with quadratic weights: for classes that are grades, in their order.
kappa:
  _target_: torchmetrics.CohenKappa
  weights: quadratic
