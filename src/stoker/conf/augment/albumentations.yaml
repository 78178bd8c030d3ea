# albumentations' own transforms, listed here. Stoker compiles those that it recognises.
# Each list must end at one fixed size, in uint8: normalising follows on the device.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Albumentations
  transforms:
    - _target_: albumentations.RandomResizedCrop
      size: ["${height:${data.image_size}}", "${width:${data.image_size}}"]
      scale: [0.35, 1.0]
    - _target_: albumentations.HorizontalFlip
    - _target_: albumentations.RandomBrightnessContrast
val:
  _target_: stoker.images.Albumentations
  transforms:
    - _target_: albumentations.SmallestMaxSize
      max_size_hw: ["${height:${data.image_size}}", "${width:${data.image_size}}"]
      interpolation: 3 # cv2.INTER_AREA, which does not alias.
    - _target_: albumentations.CenterCrop
      height: ${height:${data.image_size}}
      width: ${width:${data.image_size}}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The chance that an image has a box erased.
