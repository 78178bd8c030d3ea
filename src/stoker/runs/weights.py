"""Start a network from the weights of an earlier one."""

import torch
from torch import nn

from stoker.errors import UserError, some_of
from stoker.private import COMPILED_PREFIX
from stoker.training.finetune import last_layer


def load_weights(network: nn.Module, weights: dict[str, torch.Tensor], new_head: bool) -> None:
    """The head is the last layer that has weights. If it is to be new, it is left as it is."""
    current = network.state_dict()
    own_names = {name.replace(COMPILED_PREFIX, ""): name for name in current}
    weights = {own_names.get(name, name): tensor for name, tensor in weights.items()}
    if new_head:
        layer = last_layer(network)
        head = [name for name in current if name.rpartition(".")[0] == layer]
        weights = weights | {name: current[name] for name in head}
    odd = current.keys() ^ weights.keys()
    for name in current.keys() & weights.keys():
        has_shape = isinstance(current[name], torch.Tensor) and not nn.parameter.is_lazy(
            current[name]
        )
        if has_shape and current[name].shape != weights[name].shape:
            odd.add(name)
    if odd:
        raise UserError(
            f"The checkpoint's weights do not fit this network, at {some_of(sorted(odd), 5)}. "
            "Leave out the model settings, so that the checkpoint's own are used."
        )
    network.load_state_dict(weights)
