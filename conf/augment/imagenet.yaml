# Random resized crop, flip and colour jitter: for photos.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.RandomResizedCrop
  size: ${data.image_size}
  scale: [0.08, 1.0]
  ratio: [0.75, 1.3333333]
  flip: 0.5
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
  share: null # Of the shorter side. null takes the model's, or with none the next.
  default_share: 0.875 # At 224, a resize to 256 and then a centre crop.
color_jitter: 0.4 # Brightness, contrast and saturation. 0 turns it off.
on_device: false
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
