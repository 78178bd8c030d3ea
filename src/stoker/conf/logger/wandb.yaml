# Also log to Weights & Biases. Needs the extra `wandb`.
_target_: stoker.training.wandb_logger
project: stoker
offline: false
