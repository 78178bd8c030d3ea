# @package _global_
# A small whitened network that learns in a few epochs: for images of 16 to 64 pixels. No download.
defaults:
  - override /optim: muon

model:
  _target_: stoker_project.networks.airbench.Airbench
  name: airbench_small # Or airbench94, whose middle block is twice as wide.
  width: 32
  dropout: 0.0

inputs:
  mean: [0.4914, 0.4822, 0.4465] # CIFAR-10's.
  std: [0.2470, 0.2435, 0.2616]
  channels_last: true
