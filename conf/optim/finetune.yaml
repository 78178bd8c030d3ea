# AdamW with warm-up and linear decay: for pretrained text encoders.
_target_: stoker_project.optim.adamw
_partial_: true
lr: ${rate_for:text} # 0.0003 for MiniLM, and a tenth of that for BERT-base.
weight_decay: 0.01
warmup_share: 0.1
decay: linear
