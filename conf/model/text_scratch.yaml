# @package _global_
# A small text classifier and its tokenizer, trained from scratch in any language. It needs no download.
defaults:
  - override /optim: quick

model:
  _target_: stoker_project.networks.text.TextScratch
  width: 128
  dropout: 0.3

inputs:
  _target_: stoker.text.scratch_inputs
  vocab_size: 16000
