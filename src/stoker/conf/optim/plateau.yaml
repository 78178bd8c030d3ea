# torch's Adam, with a rate that drops whenever monitor.metric stalls. Copy it for any torch.optim class.
_target_: torch.optim.Adam
lr: 0.001
scheduler: # Or null.
  _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
  factor: 0.3
  patience: 2
