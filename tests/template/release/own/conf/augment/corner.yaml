_target_: stoker.images.augment.Augment
train:
  _target_: my_data.Corner
  size: ${data.image_size}
val:
  _target_: stoker.images.crops.CenterCrop
  size: ${data.image_size}
  share: 0.9
