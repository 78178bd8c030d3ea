# @package _global_
# A Hugging Face image classifier, by its name on the hub or from a folder.
model:
  _target_: stoker_project.networks.images.HuggingFaceNetwork
  name: microsoft/resnet-50

inputs:
  _target_: stoker.pretrained.huggingface_inputs
  name: ${model.name}
