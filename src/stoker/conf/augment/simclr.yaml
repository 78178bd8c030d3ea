# SimCLR's crop, color jitter, grayscale and blur. Use it for contrastive learning.
_target_: stoker.images.Augment
train:
  _target_: stoker.images.Torchvision
  transforms:
    - _target_: torchvision.transforms.v2.RandomResizedCrop
      size: ${data.image_size}
      scale: [0.2, 1.0]
    - _target_: torchvision.transforms.v2.RandomHorizontalFlip
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.8
      transforms:
        - _target_: torchvision.transforms.v2.ColorJitter
          brightness: 0.4
          contrast: 0.4
          saturation: 0.4
          hue: 0.1
    - _target_: torchvision.transforms.v2.RandomGrayscale
      p: 0.2
    - _target_: torchvision.transforms.v2.RandomApply
      p: 0.5
      transforms:
        - _target_: torchvision.transforms.v2.GaussianBlur
          kernel_size:
            _target_: stoker.images.blur_size # About a tenth of the image size.
            size: ${data.image_size}
val:
  _target_: stoker.images.ModelCrop # Resizes and crops as the pretrained model expects.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns MixUp off.
cutmix: 0.0 # CutMix's alpha, such as 1. 0 turns CutMix off.
erase: 0.0 # The probability of random erasing.
