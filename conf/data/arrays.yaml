# @package _global_
# Arrays of samples and targets in .npy, .npz or .pt files: data.root=PATH.
defaults:
  - override /model: mlp
  - override /augment: null

data:
  _target_: stoker.training.datamodule.ArrayDataModule
  root: null # A file, or a folder of them.
  train: null # Splits named one by one.
  val: null
  test: null
  val_share: 0.1 # Of train, held out if there is no validation split.
  samples_key: null # A word of the array's name, if it is not x, data, images or the like.
  targets_key: null # Likewise, for y, labels or targets.
  targets: auto # Or classes, or values (with module=regressor).
  cache: auto # memory reads the arrays into RAM. Otherwise they are mapped.
  sampler: ${sampler}
  inputs: ${inputs}
