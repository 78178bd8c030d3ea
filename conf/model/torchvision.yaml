# @package _global_
# A torchvision classifier, with its default pretrained weights.
model:
  _target_: stoker.models.pretrained.torchvision_network
  name: resnet18
  pretrained: true
  image_size: ${data.image_size}

inputs:
  _target_: stoker.models.pretrained.torchvision_inputs
  name: ${model.name}
