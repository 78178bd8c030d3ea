"""A ResNet for small images, which needs no download."""

from typing import Annotated, Literal

import torch
from annotated_types import Ge, Lt
from torch import nn


class CifarResNet(nn.Module):
    """Three stages that each halve the image. `resnet12` adds a block to the last two."""

    def __init__(
        self,
        num_classes: int,
        name: Literal["resnet8", "resnet12"] = "resnet8",
        width: Annotated[int, Ge(1)] = 32,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [_conv(3, width, pool=True)]
        for _ in range(2):
            layers.append(_conv(width, 2 * width, pool=True))
            width *= 2
            for _ in range({"resnet8": 1, "resnet12": 2}[name]):
                layers.append(_Residual(_conv(width, width), _conv(width, width)))
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, num_classes))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Small logits keep training stable at the high rates that short schedules need.
        return self.head(self.features(images).amax(dim=(2, 3))) / 8


class _Residual(nn.Sequential):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _conv(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        # Pooling first leaves a quarter of the values to normalise.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )
