# @package _global_
# Conversations, or prompts and responses, in JSON Lines, JSON or Parquet. See experiment=chat.
defaults:
  - _recipe
  - override /module: recipe_chat
  - override /model: recipe_chat
  - override /augment: null

data:
  _target_: stoker_project.recipes.chat.ChatData
  max_length: 1024 # Longer conversations are truncated to this many tokens.
  chat_template: null # A Jinja file, or plain for a base model. null uses the model's template.
  prompt_column: null # The key of the prompt or the messages. null tries the usual keys.
  response_column: null # The key of the response. null tries the usual keys.
  max_new_tokens: 256 # The longest reply that task=predict generates.
  encoding: null # null means UTF-8, unless the file has a byte-order mark.
