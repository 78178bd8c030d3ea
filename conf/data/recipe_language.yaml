# @package _global_
# Plain text, packed into full rows of tokens. experiment=language trains on it.
defaults:
  - _recipe
  - override /module: recipe_language
  - override /model: recipe_language
  - override /augment: null

data:
  _target_: stoker_project.recipes.language.LanguageData
  val_share: 0.05 # Of the text's end. With no split of its own, as much again tests.
  max_length: 128 # The tokens in a row.
  text_column: text # The key or column of the texts in JSON Lines or Parquet.
  encoding: null # UTF-8, or what a byte-order mark says.
