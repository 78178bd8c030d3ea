# @package _global_
# An image model of the transformers library, by its name on the hub or from a folder.
model:
  _target_: stoker.models.pretrained.HuggingFaceNetwork
  name: microsoft/resnet-50

inputs:
  _target_: stoker.models.pretrained.huggingface_inputs
  name: ${model.name}
