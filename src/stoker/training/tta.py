"""`tta=flip`: outside training, a network also looks at each image's mirror."""

from typing import Any

import torch
from torch import nn

from stoker.errors import UserError


def add_mirrored_view(network: nn.Module | None, facts: dict[str, Any]) -> None:
    """From now on, its outputs in eval mode are the mean of the two views'."""
    if network is None:
        raise UserError(
            "tta=flip works on the network of model=, and this module builds its own. Let its "
            "constructor take `network`, or leave tta out."
        )
    if "tokenizer" in facts or len(facts.get("input_shape", "CHW")) != 3:
        raise UserError("tta=flip mirrors images, and this model takes none. Leave tta out.")
    network.register_forward_hook(_with_mirror, with_kwargs=True)


def _with_mirror(
    network: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any], outputs: Any
) -> Any:
    if network.training or inputs[0].ndim != 4:  # A probe's features already hold both views.
        return outputs
    if not torch.is_tensor(outputs):
        raise UserError("tta=flip averages tensors, and this network gives none. Leave tta out.")
    mirrored = network.forward(inputs[0].flip(3), *inputs[1:], **named)
    return (outputs + (mirrored.flip(3) if outputs.ndim == 4 else mirrored)) / 2  # Such as masks.
