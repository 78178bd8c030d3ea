# @package _global_
# The LightningModule of experiment=language.
module:
  _target_: stoker_project.recipes.language.LanguageModel

monitor:
  metric: val_perplexity
