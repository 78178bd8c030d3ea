# A list of albumentations transforms. Stoker compiles the transforms that it recognizes.
# Each list must return uint8 images of one fixed size. Normalization happens later, on the device.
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
      interpolation: 3 # cv2.INTER_AREA, which avoids aliasing.
    - _target_: albumentations.CenterCrop
      height: ${height:${data.image_size}}
      width: ${width:${data.image_size}}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
