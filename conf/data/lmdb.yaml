# @package _global_
# Encoded images in an LMDB database: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

data:
  reader:
    _target_: stoker.readers.LmdbReader
    count_key: num-samples
    image_key: image-%09d
    label_key: label-%09d

loader:
  batch_size: 32
