# @package _global_
# Arrays of samples and targets in .npy, .npz, .pt or idx files: data.root=PATH.
defaults:
  - _splits
  - override /model: mlp
  - override /augment: null

data:
  _target_: stoker.training.ArrayDataModule
  samples_key: null # A word in the input array's name, if it is not a usual name such as x, data or images.
  targets_key: null # A word in the target array's name, if it is not y, labels or targets.
  pixel_range: auto # [black, white] for images of more than 8 bits. null leaves the values unchanged.
  cache: auto # memory loads the arrays into RAM, and device onto the GPU. Otherwise they are memory-mapped.
  sampler: ${sampler}
  inputs: ${inputs}
