# @package _global_
# Images and labels in an HDF5 file: data.root=PATH.
defaults:
  - _images
  - override /model: timm
  - override /augment: imagenet

data:
  reader:
    _target_: stoker.readers.Hdf5Reader
    images: images # Also finds train/images and train_images.
    labels: labels

loader:
  batch_size: 32
