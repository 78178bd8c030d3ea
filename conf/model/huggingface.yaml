# @package _global_
# An image model of the transformers library, by its name on the hub or from a folder.
model:
  _target_: stoker_project.networks.images.HuggingFaceNetwork
  name: microsoft/resnet-50

inputs:
  _target_: stoker.pretrained.huggingface_inputs
  name: ${model.name}
