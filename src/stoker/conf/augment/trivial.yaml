# Random crop, flip and TrivialAugmentWide, which is strong augmentation that needs no tuning.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: stoker.images.crop_for_size # A padded crop up to 64 pixels, or else a random resized crop.
      size: ${data.image_size}
      flip: 0.5
    - _target_: torchvision.transforms.v2.TrivialAugmentWide
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
