# @package _global_
# The LightningModule of experiment=segmentation.
module:
  _target_: stoker_project.recipes.segmentation.Segmenter

monitor:
  metric: val_miou
