# Mild crops in training, and else the whole image: for masks and boxes.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.RandomResizedCrop
  size: ${data.image_size}
  scale: [0.5, 1.0]
  ratio: [0.6, 1.67]
  flip: 0.5
val:
  _target_: stoker.images.Resize
  size: ${data.image_size}
color_jitter: 0.3
