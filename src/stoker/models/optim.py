"""Optimisers, each with a rate that warms up and then falls to zero by the last step."""

import math
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, Lt
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn, optim

NonNegative = Annotated[float, Ge(0)]
Share = Annotated[float, Ge(0), Le(1)]
Decay = Literal["linear", "cosine"]


def sgd(
    network: nn.Module,
    total_steps: int,
    *,
    lr: NonNegative,
    momentum: Annotated[float, Ge(0), Lt(1)],
    weight_decay: NonNegative,
    warmup_share: Share,
    decay: Decay,
) -> OptimizerLRSchedulerConfig:
    optimizer = optim.SGD(_groups(network, weight_decay), lr, momentum, nesterov=momentum > 0)
    return _scheduled(optimizer, total_steps, warmup_share, decay)


def adamw(
    network: nn.Module,
    total_steps: int,
    *,
    lr: NonNegative,
    weight_decay: NonNegative,
    warmup_share: Share,
    decay: Decay,
) -> OptimizerLRSchedulerConfig:
    # Fused, the update is one pass over the weights, which counts when batches are short.
    fused = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in network.parameters())
    optimizer = optim.AdamW(_groups(network, weight_decay), lr, fused=fused or None)
    # Lightning refuses to clip gradients for an optimiser that would unscale them itself.
    vars(optimizer)["_step_supports_amp_scaling"] = False
    return _scheduled(optimizer, total_steps, warmup_share, decay)


def rate_factor(step: int, total_steps: int, warmup_share: float, decay: Decay) -> float:
    """The share of the peak rate at a step. Neither the first step nor the last has rate zero."""
    warmup = round(total_steps * warmup_share)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
    return 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2


def _groups(network: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and normalisation scales are not decayed."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]


def _scheduled(
    optimizer: optim.Optimizer, total_steps: int, warmup_share: float, decay: Decay
) -> OptimizerLRSchedulerConfig:
    scheduler = optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: rate_factor(step, total_steps, warmup_share, decay)
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
