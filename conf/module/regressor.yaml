# @package _global_
# A short LightningModule for regression. Copy it to start your own.
module:
  _target_: stoker_project.regressor.Regressor
  loss:
    _target_: torch.nn.HuberLoss

monitor:
  metric: val_mae
