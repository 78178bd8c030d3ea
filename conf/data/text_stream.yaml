# @package _global_
# Texts too many to index, read anew in each pass: data.root=FILE or a glob.
defaults:
  - _text
  - override /model: transformer
  - override /augment: null

data:
  _target_: stoker_project.data.text.TextStreamDataModule
  shuffle_buffer: 20000 # Records.
  steps_per_epoch: null # One pass over the files.

loader:
  batch_size: 32

trainer:
  max_epochs: 1
