# @package _global_
# Tagged words in CoNLL's columns, CoNLL-U or JSON Lines. experiment=tagging trains on them.
defaults:
  - _recipe
  - override /module: recipe_tagging
  - override /model: recipe_tagging
  - override /augment: null

data:
  _target_: stoker_project.recipes.tagging.TaggingData
  classes: null # The names of tags that are given as numbers, from 0 on.
  word_column: null # A number from 0, or a JSON key. null finds the column, or takes `tokens`.
  tag_column: null # A number from 0, or a JSON key. null is the last column, UPOS or ner_tags.
  encoding: null # UTF-8, or what a byte-order mark says.
