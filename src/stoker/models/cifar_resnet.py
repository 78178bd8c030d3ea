"""A ResNet for small images, which needs no download."""

from typing import Annotated, Literal

import torch
from annotated_types import Ge, Lt
from torch import nn


class CifarResNet(nn.Module):
    """The usual ResNet-9. `resnet8` leaves out its first convolution, and runs a third faster."""

    def __init__(
        self,
        num_classes: int,
        name: Literal["resnet8", "resnet9"] = "resnet9",
        width: Annotated[int, Ge(1)] = 16,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        super().__init__()
        stem = [_conv(3, width)] if name == "resnet9" else []
        self.features = nn.Sequential(
            *stem,
            _conv(width if stem else 3, 2 * width, pool=True),
            _Residual(2 * width),
            _conv(2 * width, 4 * width, pool=True),
            _conv(4 * width, 8 * width, pool=True),
            _Residual(8 * width),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8 * width, num_classes))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Small logits keep training stable at the high rates that short schedules need.
        return self.head(self.features(images).amax(dim=(2, 3))) / 8


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(_conv(channels, channels), _conv(channels, channels))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _conv(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:inputs])  # It starts by passing its input on, which learns faster.
    return nn.Sequential(
        conv,
        # Pooling first leaves a quarter of the values to normalise.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )
