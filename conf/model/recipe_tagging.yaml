# @package _global_
# A Hugging Face encoder, by name or folder, with logits for every token.
defaults:
  - override /optim: finetune

model:
  _target_: stoker_project.recipes.tagging.TokenClassifier
  name: distilbert/distilbert-base-uncased

inputs:
  _target_: stoker.pretrained.transformer_inputs
  name: ${model.name}
  classifies: false
