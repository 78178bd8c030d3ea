# @package _global_
# Arrays of samples and targets in .npy, .npz, .pt or idx files: data.root=PATH.
defaults:
  - _splits
  - override /model: mlp
  - override /augment: null

data:
  _target_: stoker.training.ArrayDataModule
  samples_key: null # A word of the array's name, if it is not x, data, images or the like.
  targets_key: null # Likewise, for y, labels or targets.
  pixel_range: auto # [black, white] for images of more than 8 bits. null leaves the numbers alone.
  cache: auto # memory reads the arrays into RAM, and device onto the GPU. Otherwise they are mapped.
  sampler: ${sampler}
  inputs: ${inputs}
