# @package _global_
# Imbalanced (long-tailed) classes: CIFAR-10-LT, or your own folder with data.root=PATH.
defaults:
  - _images
  - override /model: cifar_resnet
  - override /augment: cifar
  - override /sampler: weighted

data:
  _target_: stoker_project.data.longtail.longtail
  imbalance: auto # The ratio of the largest class to the smallest. auto is 100 without data.root. null keeps all samples.
  name: cifar10 # name, url, md5 and allow_sample work as in data=cifar.
  url: null
  md5: null
  allow_sample: true
  image_size: 32

module:
  label_smoothing: 0.0

monitor:
  metric: val_balanced_accuracy
