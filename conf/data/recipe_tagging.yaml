# @package _global_
# Tagged words in CoNLL's columns, CoNLL-U or JSON Lines. experiment=tagging trains on them.
defaults:
  - _recipe
  - override /module: recipe_tagging
  - override /model: recipe_tagging
  - override /augment: null

data:
  _target_: stoker_project.recipes.tagging.TaggingData
  classes: null # If the tags are numbers, list their names here, starting with tag 0.
  word_column: null # A column number from 0, or a JSON key. null finds the column, or uses `tokens`.
  tag_column: null # A column number from 0, or a JSON key. null is the last, UPOS or `ner_tags`.
  encoding: null # null means UTF-8, unless the file has a byte-order mark.
