"""Bring together what each rank has, where the ranks' shares may be unequal or empty."""

from typing import Any

import torch
import torch.distributed as dist


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's value, in the order of the ranks. Tensors in it must be on the CPU."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_state(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """For torchmetrics, whose own way hangs or mixes types if a rank has had no batch."""
    shares = from_every_rank(state.cpu())
    return [share.to(state.device) for share in shares if share.numel()] or [state]
