# @package _global_
# A Hugging Face text classifier, by name or folder: the default for texts.
defaults:
  - override /optim: finetune

model:
  _target_: stoker_project.networks.text.TransformerNetwork
  name: auto # A small English encoder, or a multilingual one if the text needs it.
  train_embeddings: false # They are half the weights or more, and rarely worth training.

inputs:
  _target_: stoker.pretrained.transformer_inputs
  name: ${model.name}
