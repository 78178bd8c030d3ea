# @package _global_
# The LightningModule of experiment=contrastive.
module:
  _target_: stoker_project.recipes.contrastive.SimClr
  temperature: 0.2
  grey: 0.0 # The probability that a training view is converted to greyscale.

monitor:
  metric: val_loss
