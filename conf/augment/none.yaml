# No augmentation: a resize and a centre crop, in training too.
_target_: stoker.images.augment.Augment
train: ${.val}
val:
  _target_: stoker.images.crops.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
