# A list of torchvision transforms. Stoker compiles the transforms that it recognizes.
# Each list must return uint8 images of one fixed size. Normalization happens later, on the device.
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
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
