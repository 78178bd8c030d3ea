# @package _global_
# A Hugging Face chat model, by name or folder.
defaults:
  - override /optim: finetune

model:
  _target_: stoker_project.recipes.language.CausalModel
  name: HuggingFaceTB/SmolLM2-135M-Instruct

inputs:
  _target_: stoker.pretrained.transformer_inputs
  name: ${model.name}
  classifies: false
