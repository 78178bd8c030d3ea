"""The backbone of the networks that segment and detect."""

import timm
import torch
from torch import nn
from torchvision.ops import FeaturePyramidNetwork

from stoker.pretrained import downloading


class Pyramid(nn.Module):
    """The last `levels` feature maps of a convolutional timm network, each `width` deep."""

    def __init__(self, name: str, pretrained: bool, width: int, levels: int) -> None:
        super().__init__()
        last = tuple(range(-levels, 0))
        with downloading(name, pretrained):
            self.body = timm.create_model(name, pretrained, features_only=True, out_indices=last)
        depths, self.strides = self.body.feature_info.channels(), self.body.feature_info.reduction()
        self.fpn = FeaturePyramidNetwork(depths, width, norm_layer=nn.BatchNorm2d)
        self.out_channels = width

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """The finest map comes first."""
        maps = self.fpn({str(level): each for level, each in enumerate(self.body(images))})
        return {level: each.float() for level, each in maps.items()}
