# Early stopping: stop when monitor.metric has not improved for `patience` validations.
early_stopping:
  _target_: stoker.training.EarlyStop
  metric: ${monitor.metric}
  mode: ${monitor.mode}
  patience: 3
  min_delta: 0.0
