# Strong crops and colour jitter: for views that are to be matched.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.RandomResizedCrop
  size: ${data.image_size}
  scale: [0.25, 1.0]
  flip: 0.5
val:
  _target_: stoker.images.CenterCrop
  size: ${data.image_size}
color_jitter: 0.6
