# Train low-rank adapters (LoRA) and the head, for less memory and small checkpoints. It needs peft.
_target_: stoker.training.Lora
rank: 16
alpha: 32.0 # An adapter's output is multiplied by alpha / rank.
dropout: 0.0
layers: null # Layer names such as [q_proj,v_proj]. null adapts every linear layer of the backbone.
