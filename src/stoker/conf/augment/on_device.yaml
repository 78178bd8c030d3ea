# Crop and flip on the device too: for a fast GPU with few cores to feed it.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.crop_for_size # Pad-crop up to 64 pixels, else random resized crop.
  size: ${data.image_size}
  flip: 0.5
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
on_device: true
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
