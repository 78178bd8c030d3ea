# No augmentation: a resize and a centre crop, in training too.
_target_: stoker.images.Augment
train: ${.val}
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
