# @package _global_
# torchvision's FCOS detector on a convolutional timm network.
model:
  _target_: stoker_project.recipes.detection.fcos_network
  name: resnet18.a1_in1k
  pretrained: true
  width: 64 # A multiple of 32.
  image_size: ${data.image_size}

inputs:
  _target_: stoker.pretrained.timm_inputs
  name: ${model.name}
