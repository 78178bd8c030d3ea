# AdamW with warm-up and linear decay. Use it for pretrained text models.
_target_: stoker_project.optim.adamw
_partial_: true
lr: ${rate_for:text} # The learning rate: 0.0003 for MiniLM, and 0.00003 for BERT-base.
weight_decay: 0.01
warmup_share: 0.1
decay: linear
