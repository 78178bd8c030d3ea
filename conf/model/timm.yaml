# @package _global_
# Any pretrained timm network. This is the default for photos.
model:
  _target_: stoker_project.networks.images.timm_network
  name: resnet18.a1_in1k
  pretrained: true
  image_size: ${data.image_size}

inputs:
  _target_: stoker.pretrained.timm_inputs
  name: ${model.name}
