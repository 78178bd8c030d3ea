# @package module.metrics
# Macro F1. Multi-label classification uses a threshold of 0.5.
f1:
  _target_: torchmetrics.F1Score
  average: macro
