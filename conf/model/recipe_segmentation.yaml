# @package _global_
# A feature pyramid on a convolutional timm network, with logits for every pixel.
model:
  _target_: stoker_project.recipes.segmentation.SemanticFpn
  name: resnet18.a1_in1k
  pretrained: true
  width: 64

inputs:
  _target_: stoker.pretrained.timm_inputs
  name: ${model.name}
