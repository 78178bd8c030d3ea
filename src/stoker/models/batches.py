"""Feed a network from any of the usual kinds of batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stoker.errors import UserError

_TARGETS = ("label", "labels", "target")


def outputs_of(network: nn.Module, batch: Any) -> torch.Tensor:
    """An `image` or `input` is the network's one argument, and a text's tensors go by name."""
    inputs = batch if isinstance(batch, Mapping) else batch[0]
    if not isinstance(inputs, Mapping):
        return network(inputs)
    for name in ("image", "input"):
        if name in inputs:
            return network(inputs[name])
    return network(**{name: inputs[name] for name in inputs if name not in (*_TARGETS, "index")})


def targets_of(batch: Any) -> torch.Tensor:
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[1]
    for name in _TARGETS if isinstance(batch, Mapping) else ():
        if name in batch:
            return batch[name]
    raise UserError(
        "The batch has no targets. Let the Dataset return (input, target), or a dict with `label`, "
        "or set module._target_ to a LightningModule that knows this batch."
    )
