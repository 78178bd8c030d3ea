# @package _global_
# A Hugging Face language model, by name or folder.
defaults:
  - override /optim: finetune

model:
  _target_: stoker_project.recipes.language.CausalModel
  name: distilbert/distilgpt2

inputs:
  _target_: stoker.pretrained.transformer_inputs
  name: ${model.name}
  classifies: false
