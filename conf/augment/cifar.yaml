# Pad-crop and flip: for small images.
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
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
