# @package _global_
# The LightningModule for classes, tags and values, with its loss and scores.
module:
  _target_: stoker_project.module.Classifier
  loss: null # A _target_. null is cross-entropy; for tags the binary one, and for values MSE.
  metrics: {} # Names, each with a torchmetrics _target_. metrics= has some ready.
  # These three change the default loss for classes.
  label_smoothing: 0.1 # Not applied along with either of the next two.
  class_weighting: 0.0 # 1 makes every class count equally in the loss; 0.5 is softer.
  logit_adjustment: 0.0 # 1 trains with each class's log frequency added to its logit.

monitor: # What selects best.ckpt.
  metric: val_accuracy # For tags it becomes val_map, and for values val_mae.
