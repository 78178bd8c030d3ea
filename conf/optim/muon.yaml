# Muon for the convolutions, and SGD for the other weights. The learning rates suit model=airbench.
_target_: stoker_project.optim.muon
_partial_: true
lr: 0.1
bias_lr: 3.3
head_lr: 42.0
momentum: 0.6
weight_decay: 0.0 # It applies to the biases and the head.
warmup_share: 0.0
decay: linear
