# AdamW with warm-up and cosine decay. Use it for fine-tuning, or as a first choice for a new network.
_target_: stoker_project.optim.adamw
_partial_: true
lr: ${rate_for:images} # The learning rate: 0.001, or less for a pretrained transformer or ConvNeXt.
weight_decay: 0.05
warmup_share: 0.1
decay: cosine
