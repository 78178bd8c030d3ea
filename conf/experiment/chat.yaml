# @package _global_
# Fine-tune a chat model on the conversations in data.root=PATH. Add finetune=lora to save memory.
defaults:
  - override /data: recipe_chat

loader:
  batch_size: 4

trainer:
  max_epochs: 3
