# @package _global_
# Stream a text dataset that is too large to cache: data.root=FILE or a glob pattern.
defaults:
  - _text
  - override /model: transformer
  - override /augment: null

data:
  _target_: stoker_project.data.text.TextStreamDataModule
  shuffle_buffer: 20000 # The number of records in the shuffle buffer.
  steps_per_epoch: null # null makes an epoch one pass over the files.

loader:
  batch_size: 32

trainer:
  max_epochs: 1
