"""Fit any network to inputs that it was not made for: further features, or other channels."""

from typing import Any

import torch
from torch import nn

from stoker.errors import UserError


class WithFeatures(nn.Module):
    """One hidden layer, on the features and on what the last layer of `network` is given.

    The network is built with `WIDTH` outputs, so its last layer is its share of the hidden one.
    """

    WIDTH = 256

    def __init__(self, network: nn.Module, num_features: int, num_outputs: int) -> None:
        super().__init__()
        self.network, self.definition = network, getattr(network, "definition", None)
        self.features = nn.Linear(num_features, self.WIDTH)
        self.head = nn.Linear(self.WIDTH, num_outputs)
        # A pretrained network's rate may be far too low for new layers that are to learn alone.
        nn.init.normal_(self.features.weight)

    def forward(
        self, image: torch.Tensor | None = None, features: Any = None, **tokens: torch.Tensor
    ) -> torch.Tensor:
        if features is None:
            raise UserError(
                "The network is not given the batch's `features`. In your module, take the batch "
                "as a dict, and call stoker.outputs_of(self.network, batch)."
            )
        hidden = self.network(**tokens) if image is None else self.network(image)
        return self.head(nn.functional.gelu(hidden + self.features(features)))


@torch.no_grad()
def set_channels(network: nn.Module, channels: int) -> None:
    """Repeat the colours' weights in the first convolution, so that grey gives what it did."""
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if (first := next(layers, None)) is None or first.weight.shape[1] != 3 or first.groups != 1:
        raise UserError(
            f"The images have {channels} channels, and {type(network).__name__} does not begin "
            "with a convolution of three. Let it take `in_channels`, or pass data.channels=3."
        )
    weight = first.weight[:, torch.arange(channels) % 3]
    weight += (first.weight.sum(1, keepdim=True) - weight.sum(1, keepdim=True)) / channels
    first.weight, first.in_channels = nn.Parameter(weight, first.weight.requires_grad), channels
    for part in network.modules():  # The models of transformers check their input against this.
        for owner in (part, getattr(part, "config", None)):
            if getattr(owner, "num_channels", None) == 3 and not isinstance(owner, nn.GroupNorm):
                owner.num_channels = channels  # type: ignore[union-attr]
