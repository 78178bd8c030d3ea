# @package _global_
# torchvision's FCOS detector on a convolutional timm network, or a Hugging Face detector.
# A name with a slash, such as facebook/detr-resnet-50, selects the Hugging Face detector.
model:
  _target_: ${if_hub:${model.name},stoker.pretrained.HuggingFaceDetector,stoker_project.recipes.detection.fcos_network}
  name: resnet18.a1_in1k
  pretrained: true
  width: 64 # The number of channels in the feature pyramid, which must be a multiple of 32.
  image_size: ${data.image_size}

inputs:
  _target_: ${if_hub:${model.name},stoker.pretrained.huggingface_task_inputs,stoker.pretrained.timm_inputs}
  name: ${model.name}
