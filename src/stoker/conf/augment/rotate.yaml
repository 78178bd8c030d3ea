# Random crop, both flips and any rotation. Use it for images with no upright, such as cells or maps.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: stoker.images.crop_for_size # A padded crop up to 64 pixels, or else a random resized crop.
      size: ${data.image_size}
      flip: 0.5
    - _target_: torchvision.transforms.v2.RandomVerticalFlip
    - _target_: torchvision.transforms.v2.RandomRotation
      degrees: 180
      interpolation: bilinear
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
