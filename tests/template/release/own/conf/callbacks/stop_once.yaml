stop_once:
  _target_: my_models.StopOnce
