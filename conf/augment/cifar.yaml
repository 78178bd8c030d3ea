# Pad-crop and flip: for small images.
_target_: stoker.images.augment.Augment
train:
  _target_: stoker.images.crops.PadCrop
  size: ${data.image_size}
  padding: 4
  flip: 0.5
val:
  _target_: stoker.images.crops.CenterCrop
  size: ${data.image_size}
color_jitter: 0
on_device: false
