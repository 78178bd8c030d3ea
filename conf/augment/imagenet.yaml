# Random resized crop, horizontal flip and color jitter. Use it for photos.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.RandomResizedCrop
  size: ${data.image_size}
  scale: [0.08, 1.0]
  ratio: [0.75, 1.3333333]
  flip: 0.5
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
  share: null # The crop's fraction of the shorter side. null uses the model's value, or default_share.
  default_share: 0.875 # For a size of 224, this resizes to 256 and then crops the center.
color_jitter: 0.4 # The strength for brightness, contrast and saturation. 0 turns color jitter off.
on_device: false
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
