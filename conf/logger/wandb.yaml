# Also log to Weights & Biases. Needs `pip install wandb`.
_target_: lightning.pytorch.loggers.WandbLogger
project: stoker
offline: false
