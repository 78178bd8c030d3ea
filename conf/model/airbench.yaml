# @package _global_
# A small network for images of 16 to 64 pixels, which learns in a few epochs. It needs no download.
defaults:
  - override /optim: muon

model:
  _target_: stoker_project.networks.airbench.Airbench
  name: airbench_small # Or airbench94, whose middle block is twice as wide.
  width: 32
  dropout: 0.0

inputs:
  mean: [0.4914, 0.4822, 0.4465] # The statistics of CIFAR-10.
  std: [0.2470, 0.2435, 0.2616]
  channels_last: true
