# @package _global_
# The LightningModule of experiment=chat.
module:
  _target_: stoker_project.recipes.chat.ChatModel

monitor:
  metric: val_perplexity
