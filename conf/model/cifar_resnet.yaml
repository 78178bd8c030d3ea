# @package _global_
# A small ResNet for images of up to about 64 pixels, trained from scratch. It needs no download.
defaults:
  - override /optim: sgd

model:
  _target_: stoker_project.networks.images.CifarResNet
  name: resnet9 # Or resnet8.
  width: 16 # This width trains in minutes on a laptop. On a GPU, try 64.
  dropout: 0.0

inputs:
  mean: [0.4914, 0.4822, 0.4465] # The statistics of CIFAR-10.
  std: [0.2470, 0.2435, 0.2616]
  channels_last: true
