# torchvision's own transforms, listed here. Stoker compiles those that it recognises.
# Each list must end at one fixed size, in uint8: normalising follows on the device.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${data.image_size}
      scale: [0.35, 1.0]
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.TrivialAugmentWide
val:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: torchvision.transforms.v2.Resize
      size: ${data.image_size}
    - _target_: torchvision.transforms.v2.CenterCrop
      size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
