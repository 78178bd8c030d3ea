# One cycle of Nesterov SGD: for training convolutional networks from scratch.
_target_: stoker.models.optim.sgd
_partial_: true
lr: 0.3
momentum: 0.9
weight_decay: 0.0005
warmup_share: 0.2
decay: linear
