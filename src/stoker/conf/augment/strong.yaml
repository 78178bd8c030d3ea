# Crops, colour jitter, erasing, MixUp and CutMix: for training from scratch, for a hundred epochs.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.crop_for_size # Pad-crop up to 64 pixels, else random resized crop.
  size: ${data.image_size}
  flip: 0.5
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0.4
on_device: false
mixup: 0.2
cutmix: 1.0
erase: 0.25
