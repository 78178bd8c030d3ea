# Crop, color jitter, random erasing, MixUp and CutMix. Use it for long training from scratch.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.crop_for_size # A padded crop up to 64 pixels, or else a random resized crop.
  size: ${data.image_size}
  flip: 0.5
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
color_jitter: 0.4
on_device: false
mixup: 0.2
cutmix: 1.0
erase: 0.25
