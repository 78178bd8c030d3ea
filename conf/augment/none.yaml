# No augmentation: a resize and a centre crop, in training too.
_target_: stoker.images.augment.Augment
train: ${.val}
val:
  _target_: stoker.images.crops.CenterCrop
  size: ${data.image_size}
color_jitter: 0
