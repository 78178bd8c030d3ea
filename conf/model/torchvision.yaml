# @package _global_
# A torchvision classifier, with its default pretrained weights.
model:
  _target_: stoker_project.networks.images.torchvision_network
  name: resnet18
  pretrained: true
  image_size: ${data.image_size}

inputs:
  _target_: stoker.pretrained.torchvision_inputs
  name: ${model.name}
