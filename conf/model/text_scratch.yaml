# @package _global_
# A small text network with its own tokenizer, trained from scratch: any language, no download.
defaults:
  - override /optim: quick

model:
  _target_: stoker_project.networks.text.TextScratch
  width: 128
  dropout: 0.3

inputs:
  _target_: stoker.text.scratch_inputs
  vocab_size: 16000
