# Also log to Weights & Biases. Needs the extra `wandb`.
_target_: stoker.training.trackers.wandb
project: stoker
offline: false
