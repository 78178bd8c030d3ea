"""A ResNet for small images, which needs no download."""

from typing import Annotated, Literal

import torch
from annotated_types import Ge, Lt
from torch import nn


class CifarResNet(nn.Module):
    """`resnet9` has a residual block in its first and last stage; `resnet11` in all three."""

    def __init__(
        self,
        num_classes: int,
        name: Literal["resnet9", "resnet11"] = "resnet9",
        width: Annotated[int, Ge(1)] = 16,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [_conv(3, width)]
        for stage in range(3):
            layers.append(_conv(width, 2 * width, pool=True))
            width *= 2
            if stage != 1 or name == "resnet11":
                layers.append(_Residual(_conv(width, width), _conv(width, width)))
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, num_classes))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Small logits keep training stable at the high rates that short schedules need.
        return self.head(self.features(images).amax(dim=(2, 3))) / 8


class _Residual(nn.Sequential):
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
