# @package _global_
# The LightningModule of experiment=tagging.
module:
  _target_: stoker_project.recipes.tagging.Tagger

monitor:
  metric: val_f1
