# Random crop with padding, and horizontal flip. Use it for small images.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.PadCrop
  size: ${data.image_size}
  padding: 4
  flip: 0.5
val:
  _target_: stoker.images.CenterCrop
  size: ${data.image_size}
color_jitter: 0
on_device: false
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
