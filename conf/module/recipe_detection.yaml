# @package _global_
# The LightningModule of experiment=detection.
module:
  _target_: stoker_project.recipes.detection.Detector

monitor:
  metric: val_map_50
