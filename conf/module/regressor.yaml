# @package _global_
# A LightningModule that predicts numbers: a worked example of your own.
module:
  _target_: stoker_project.regressor.Regressor
  loss:
    _target_: torch.nn.HuberLoss

monitor:
  metric: val_mae
