# torch's Adam and OneCycleLR, which peaks at lr and spans the run.
_target_: torch.optim.Adam
lr: 0.003
scheduler:
  _target_: torch.optim.lr_scheduler.OneCycleLR
