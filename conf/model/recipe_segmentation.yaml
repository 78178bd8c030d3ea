# @package _global_
# A feature pyramid on a convolutional timm network, or a Hugging Face segmentation model.
# A name with a slash, such as nvidia/mit-b0 or a folder's path, selects the Hugging Face model.
model:
  _target_: ${if_hub:${model.name},stoker.pretrained.HuggingFaceSegmenter,stoker_project.recipes.segmentation.SemanticFpn}
  name: resnet18.a1_in1k
  pretrained: true
  width: 64 # The number of channels in the feature pyramid.

inputs:
  _target_: ${if_hub:${model.name},stoker.pretrained.huggingface_task_inputs,stoker.pretrained.timm_inputs}
  name: ${model.name}
