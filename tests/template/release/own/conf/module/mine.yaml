# @package _global_
module:
  _target_: my_models.Penalised
  penalty: 0.01

monitor:
  metric: val_loss
  mode: min
