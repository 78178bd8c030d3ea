# @package _global_
# A small ResNet, trained from scratch: for images of up to about 64 pixels. No download.
defaults:
  - override /optim: sgd

model:
  _target_: stoker_project.networks.images.CifarResNet
  name: resnet9 # Or resnet8.
  width: 16 # Minutes on a laptop. On a GPU, try 64.
  dropout: 0.0

inputs:
  mean: [0.4914, 0.4822, 0.4465] # CIFAR-10's.
  std: [0.2470, 0.2435, 0.2616]
  channels_last: true
