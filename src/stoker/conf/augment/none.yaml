# No augmentation. Training also uses only a resize and a center crop.
_target_: stoker.images.Augment
train: ${.val}
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
