# AdamW with warm-up and cosine decay: for fine-tuning, and a safe start for a new network.
_target_: stoker_project.optim.adamw
_partial_: true
lr: ${rate_for:images} # 0.001, or less for a pretrained transformer or ConvNeXt.
weight_decay: 0.05
warmup_share: 0.1
decay: cosine
