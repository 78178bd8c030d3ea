"""A small network that learns in a few epochs, after Keller Jordan's cifar10-airbench.

The whitening layer and training by Muon (`optim=muon`) are his ideas: see arXiv 2404.00498.
"""

from typing import Annotated, Literal

import torch
from annotated_types import Ge, Lt
from torch import nn
from torch.nn import functional

# The channels of the three blocks, as multiples of `width`.
WIDTHS = {"airbench_small": (1, 2, 4), "airbench94": (1, 4, 4)}


class Airbench(nn.Module):
    """A network of a whitening layer, three blocks of two convolutions, and a linear head."""

    def __init__(
        self,
        num_classes: int,
        name: Literal["airbench_small", "airbench94"] = "airbench_small",
        width: Annotated[int, Ge(1)] = 32,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        layers, channels = [Whitening(in_channels), nn.ReLU(inplace=True)], 8 * in_channels
        for outputs in (width * multiple for multiple in WIDTHS[name]):
            layers += [_conv(channels, outputs), nn.MaxPool2d(2), _norm(outputs), nn.GELU()]
            layers += [_conv(outputs, outputs), _norm(outputs), nn.GELU()]
            channels = outputs
        self.features = nn.Sequential(*layers)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(channels, num_classes, bias=False)
        nn.init.normal_(self.head.weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.dropout(self.features(images).amax(dim=(2, 3)))
        return self.head(features) * (2 / self.head.in_features)


class Whitening(nn.Module):
    """A fixed convolution that decorrelates the values of each 2 x 2 patch, with equal variances.

    The filters are computed from the first training batch. Each filter is paired with its negative,
    so that the ReLU that follows loses no information.
    """

    filters: torch.Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("filters", torch.zeros(8 * channels, channels, 2, 2))
        self._is_set = False

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.training and not self._is_set:
            # Keep the filters if they were loaded from a checkpoint.
            if not self.filters.any():
                self.filters.copy_(_whitening_filters(images))
            self._is_set = True
        return functional.conv2d(images, self.filters)


def _whitening_filters(images: torch.Tensor) -> torch.Tensor:
    patches = functional.unfold(images[:256].cpu().double(), 2).transpose(1, 2).flatten(0, 1)
    variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
    filters = (directions / (variances + 5e-4).sqrt()).T.reshape(len(variances), -1, 2, 2)
    return torch.cat([filters, -filters])


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    # Initialise the convolution as the identity, which makes it learn faster.
    nn.init.dirac_(conv.weight[:inputs])
    return conv


def _norm(channels: int) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm
