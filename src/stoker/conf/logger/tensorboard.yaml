# Also log to TensorBoard, in the run folder. Needs the extra `tensorboard`.
_target_: lightning.pytorch.loggers.TensorBoardLogger
name: tensorboard
default_hp_metric: false
