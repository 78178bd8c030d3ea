# @package _global_
# CIFAR-10 or CIFAR-100, downloaded or read from data.root (class folders or the official files).
defaults:
  - _images
  - override /model: cifar_resnet
  - override /augment: cifar

data:
  _target_: stoker_project.data.images.cifar
  name: cifar10 # The dataset to download: cifar10 or cifar100.
  url: null # A mirror of the official archive.
  md5: null # The checksum of the file at url, if it is not the official archive.
  allow_sample: true # If the download fails, true trains on generated images and false raises an error.
  image_size: 32

trainer:
  max_epochs: 5
