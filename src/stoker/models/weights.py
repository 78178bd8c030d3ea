"""Start a network from the weights of an earlier one."""

import torch
from torch import nn

from stoker.errors import UserError, some_of


def load_weights(network: nn.Module, weights: dict[str, torch.Tensor], new_head: bool) -> None:
    """The head is the last layer that has weights. If it is to be new, it is left as it is."""
    own = network.state_dict()
    layers = [n for n, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if new_head and layers:
        head = [name for name in own if name.rpartition(".")[0] == layers[-1]]
        weights = weights | {name: own[name] for name in head}
    shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (own, weights)]
    if odd := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(
            f"The checkpoint's weights do not fit this network, at {some_of(odd, 5)}. "
            "Leave out the model settings, so that the checkpoint's own are used."
        )
    network.load_state_dict(weights)
