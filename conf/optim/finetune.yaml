# AdamW with warm-up and linear decay: for small pretrained text encoders.
_target_: stoker_project.optim.adamw
_partial_: true
lr: 0.0003 # For BERT-base and larger, try 3e-5.
weight_decay: 0.01
warmup_share: 0.1
decay: linear
