# SimCLR's crop, colour jitter, greyscale and blur: for contrastive learning.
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
            _target_: stoker.images.blur_size # About a tenth of the side.
            size: ${data.image_size}
val:
  _target_: stoker.images.ModelCrop # As a pretrained model's own preprocessing does it.
  size: ${data.image_size}
color_jitter: 0
mixup: 0.0 # MixUp's alpha, such as 0.2. 0 turns each of these three off.
cutmix: 0.0 # CutMix's alpha, such as 1.
erase: 0.0 # The probability that a box of an image is erased.
