# @package _global_
# The LightningModule of experiment=segmentation.
module:
  _target_: stoker_project.recipes.segmentation.Segmenter
  loss: null # A loss with a _target_, such as a Dice loss. null is cross-entropy.
  class_weights: null # A weight for each class in the cross-entropy, such as [1, 5].

monitor:
  metric: val_miou
