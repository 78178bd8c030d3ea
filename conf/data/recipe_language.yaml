# @package _global_
# Plain text, packed into full rows of tokens. experiment=language trains on it.
defaults:
  - _recipe
  - override /module: recipe_language
  - override /model: recipe_language
  - override /augment: null

data:
  _target_: stoker_project.recipes.language.LanguageData
  val_share: 0.05 # The fraction at the text's end that validates. With no splits, as much tests.
  max_length: 128 # The number of tokens in a row.
  text_column: text # The key or column of the texts in JSON Lines or Parquet.
  max_new_tokens: null # If set, task=predict continues each line of its input by so many tokens.
  encoding: null # null means UTF-8, unless the file has a byte-order mark.
