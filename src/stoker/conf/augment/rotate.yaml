# Crop, both flips and any rotation: for images that have no upright, such as cells or maps.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: stoker.images.crop_for_size # A pad-crop up to 64 pixels, else a random resized crop.
      size: ${data.image_size}
      flip: 0.5
    - _target_: torchvision.transforms.v2.RandomVerticalFlip
    - _target_: torchvision.transforms.v2.RandomRotation
      degrees: 180
      interpolation: bilinear
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The probability that a box of an image is erased.
