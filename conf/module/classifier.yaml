# @package _global_
# The LightningModule for classification, multi-label classification and regression.
module:
  _target_: stoker_project.module.Classifier
  loss: null # A _target_. null uses cross-entropy, binary cross-entropy (multi-label) or MSE (regression).
  metrics: {} # Extra metrics by name, each with a torchmetrics _target_. See also the group metrics=.
  # These three keys change the default classification loss.
  label_smoothing: 0.1 # It is not applied together with class_weighting or logit_adjustment.
  class_weighting: 0.0 # 1 makes every class count equally in the loss. 0.5 is a milder correction.
  logit_adjustment: 0.0 # 1 trains with each class's log frequency added to its logit.

monitor: # The metric that selects best.ckpt.
  metric: val_accuracy # Multi-label classification uses val_map instead, and regression uses val_mae.
