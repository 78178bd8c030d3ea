# @package module.metrics
# F1, as the mean over the classes; for tags, at a threshold of 0.5.
f1:
  _target_: torchmetrics.F1Score
  average: macro
