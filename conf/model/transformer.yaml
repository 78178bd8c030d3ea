# @package _global_
# A Hugging Face text classifier, by its name on the hub or from a folder. This is the default for text.
defaults:
  - override /optim: finetune

model:
  _target_: stoker_project.networks.text.TransformerNetwork
  name: auto # auto picks a small English encoder, or a multilingual encoder if the text needs it.
  train_embeddings: false # The embeddings are at least half of the weights, and training them rarely helps.

inputs:
  _target_: stoker.pretrained.transformer_inputs
  name: ${model.name}
