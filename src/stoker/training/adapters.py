"""Adapt a network to extra features, other channel counts, flipped views or synced batch norm."""

import sys
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.layer_sync import TorchSyncBatchNorm
from torch import nn

from stoker.core.errors import UserError
from stoker.core.patches import batch_norm_base


class WithFeatures(nn.Module):
    """A wrapper that combines a network with tabular features, through one hidden layer.

    The hidden layer receives both the features and the input of the network's last layer. The
    network is built with `WIDTH` outputs, so its last layer forms one part of the hidden layer.
    """

    WIDTH = 256

    def __init__(self, network: nn.Module, num_features: int, num_outputs: int) -> None:
        super().__init__()
        self.network, self.definition = network, getattr(network, "definition", None)
        self.features = nn.Linear(num_features, self.WIDTH)
        self.head = nn.Linear(self.WIDTH, num_outputs)
        # Start with large weights, because the learning rate for a pretrained network may be far
        # too low for new layers that learn from scratch.
        nn.init.normal_(self.features.weight)

    def forward(
        self,
        image: torch.Tensor | None = None,
        features: torch.Tensor | None = None,
        **tokens: torch.Tensor,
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
    """Change the first convolution to take `channels` input channels, by repeating its weights.

    The sum of the weights over channels is kept, so a grey image gives the same output as before.
    """
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if (first := next(layers, None)) is None or first.weight.shape[1] != 3 or first.groups != 1:
        raise UserError(
            f"The images have {channels} channels, and {type(network).__name__} does not begin "
            "with a three-channel convolution that can be adapted. Let its constructor take "
            "`in_channels`, or pass data.channels=3."
        )
    weight = first.weight[:, torch.arange(channels) % 3]
    weight += (first.weight.sum(1, keepdim=True) - weight.sum(1, keepdim=True)) / channels
    first.weight, first.in_channels = nn.Parameter(weight, first.weight.requires_grad), channels
    # Hugging Face models check their input against `num_channels`.
    for part in network.modules():
        for owner in (part, getattr(part, "config", None)):
            if getattr(owner, "num_channels", None) == 3 and not isinstance(owner, nn.GroupNorm):
                owner.num_channels = channels  # type: ignore[union-attr]


def add_mirrored_view(network: nn.Module | None, facts: dict[str, Any]) -> None:
    """Make the network average its outputs for an image and its horizontal flip, in eval mode."""
    if network is None:
        raise UserError(
            "tta=flip works on the network of model=, and this module builds its own. Let its "
            "constructor take `network`, or leave tta out."
        )
    if "tokenizer" in facts or len(facts.get("input_shape", "CHW")) != 3:
        raise UserError(
            "tta=flip mirrors images, but this model does not take images. Leave tta out."
        )
    network.register_forward_hook(_with_mirror, with_kwargs=True)


def _with_mirror(
    network: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], outputs: Any
) -> Any:
    # The cached features of a linear probe are already averaged over both views.
    if network.training or inputs[0].ndim != 4:
        return outputs
    if not torch.is_tensor(outputs):
        raise UserError(
            "tta=flip averages tensors, but this network does not return a tensor. Leave tta out."
        )
    mirrored = network.forward(inputs[0].flip(3), *inputs[1:], **named)
    # Spatial outputs, such as masks, are flipped back before they are averaged.
    return (outputs + (mirrored.flip(3) if outputs.ndim == 4 else mirrored)) / 2


class SyncBatchNorm(TorchSyncBatchNorm):
    """A plugin that converts batch norm layers to synchronised batch norm.

    torch's converter would drop the activation inside timm's `BatchNormAct2d`.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        # A layer may be used in several places, and must stay shared.
        converted: dict[nn.Module, nn.Module] = {}
        for path, layer in list(model.named_modules(remove_duplicate=False)):
            if isinstance(layer, batch_norm_base()) and not isinstance(layer, nn.SyncBatchNorm):
                model.set_submodule(path, converted.setdefault(layer, _synchronised(path, layer)))
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Return the model unchanged.

        Outside training, synchronised layers act as plain batch norm and have the same weight
        names.
        """
        return model


def refuse_without_gpus(trainer: Trainer) -> None:
    """Raise a `UserError` if batch norm would be synchronised across CPU ranks."""
    if trainer.world_size > 1 and trainer.strategy.root_device.type == "cpu":
        raise UserError(
            "Synchronised batch norm works only on GPUs. Set trainer.sync_batchnorm=false."
        )


def _synchronised(path: str, layer: nn.Module) -> nn.Module:
    forward, timm = type(layer).forward, sys.modules.get("timm.layers")
    if forward is batch_norm_base().forward:
        return nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    if timm and forward is timm.BatchNormAct2d.forward:
        return timm.convert_sync_batchnorm(layer)
    raise UserError(
        f"trainer.sync_batchnorm=true would replace {path}, a {type(layer).__name__}, and lose its "
        "own `forward`. Derive it from torch.nn.SyncBatchNorm, or set trainer.sync_batchnorm=false."
    )
