# @package _global_
# Images in WebDataset tar shards: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

data:
  reader:
    _target_: stoker.readers.WebDatasetReader
    image: null # The image's suffix, if a sample has several images.
    label: cls # The label's suffix, or json:FIELD.

loader:
  batch_size: 32
