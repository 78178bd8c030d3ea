# @package _global_
# Classes of very different sizes: CIFAR-10-LT, or your own folder with data.root=PATH.
defaults:
  - _images
  - override /model: cifar_resnet
  - override /augment: cifar
  - override /sampler: weighted

data:
  _target_: stoker_project.data.longtail.longtail
  imbalance: auto # Largest class to smallest. auto is 100 with no data.root; null keeps the counts.
  name: cifar10 # These four are as for data=cifar.
  url: null
  md5: null
  allow_sample: true
  image_size: 32

module:
  label_smoothing: 0.0

monitor:
  metric: val_balanced_accuracy
