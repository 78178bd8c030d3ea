# Stop once monitor.metric has not improved for a few validations.
early_stopping:
  _target_: stoker.training.EarlyStop
  metric: ${monitor.metric}
  mode: ${monitor.mode}
  patience: 3
  min_delta: 0.0
