# Adam with ReduceLROnPlateau on monitor.metric. Copy this file to use any torch.optim class.
_target_: torch.optim.Adam
lr: 0.001
scheduler: # null keeps the learning rate constant.
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  factor: 0.3
  patience: 2
