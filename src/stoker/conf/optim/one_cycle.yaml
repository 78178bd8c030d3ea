# Adam with the OneCycleLR scheduler, which spans the run and peaks at the learning rate `lr`.
_target_: torch.optim.Adam
lr: 0.003
scheduler:
  _target_: torch.optim.lr_scheduler.OneCycleLR
