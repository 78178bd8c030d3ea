# Nesterov SGD with warm-up and linear decay. Use it to train convolutional networks from scratch.
_target_: stoker_project.optim.sgd
_partial_: true
lr: 0.25
momentum: 0.9
weight_decay: 0.0003
warmup_share: 0.2
decay: linear
