# Crop, flip and RandAugment: for training from scratch.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: stoker.images.crop_for_size # A pad-crop up to 64 pixels, else a random resized crop.
      size: ${data.image_size}
      flip: 0.5
    - _target_: torchvision.transforms.v2.RandAugment
      num_ops: 2
      magnitude: 9
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The probability that a box of an image is erased.
