"""Optimisers, each with a rate that warms up and then falls to zero by the last step."""

import math
from itertools import zip_longest
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, Lt
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn, optim

from stoker import UserError
from stoker.training import Muon, allow_gradient_clipping, by_rate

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
    """`optim=sgd`. The module passes the first two arguments, and the YAML file the rest."""
    optimizer = optim.SGD(_groups(network, lr, weight_decay), lr, momentum, nesterov=momentum > 0)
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
    """`optim=adamw`, and the presets that build on it."""
    # Fused, the update is one pass over the weights, which counts when batches are short.
    fused = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in network.parameters())
    optimizer = optim.AdamW(_groups(network, lr, weight_decay), lr, fused=fused or None)
    allow_gradient_clipping(optimizer)
    return _scheduled(optimizer, total_steps, warmup_share, decay)


def muon(
    network: nn.Module,
    total_steps: int,
    *,
    lr: NonNegative,
    bias_lr: NonNegative,
    head_lr: NonNegative,
    momentum: Annotated[float, Ge(0), Lt(1)],
    weight_decay: NonNegative,
    warmup_share: Share,
    decay: Decay,
) -> OptimizerLRSchedulerConfig:
    """`optim=muon`: orthogonal steps for the convolutions, and SGD for the biases and the head."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    plain = {"momentum": 0.85, "weight_decay": weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 2], "orthogonal": True},
        {"params": [p for p in trained if p.ndim == 2], "lr": head_lr, **plain},
        {"params": [p for p in trained if p.ndim < 2], "lr": bias_lr, **plain},
    ]
    return _scheduled(Muon(by_rate(groups, lr), lr, momentum), total_steps, warmup_share, decay)


def rate_factor(step: int, total_steps: int, warmup_share: float, decay: Decay) -> float:
    """The share of the peak rate at a step. Neither the first step nor the last has rate zero."""
    warmup = round(total_steps * warmup_share)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
    return 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2


class _Schedule(optim.lr_scheduler.LambdaLR):
    """A group of weights that a callback adds, or gives another rate, takes that rate as its peak.

    Lightning's `BaseFinetuning` and `LearningRateFinder` do so, and `LambdaLR` allows neither.
    """

    def get_lr(self) -> list[Any]:
        groups = self.optimizer.param_groups
        if self.last_epoch > 0:
            for group, scheduled in zip_longest(groups, self.get_last_lr()):
                if group["lr"] != scheduled:
                    group["initial_lr"] = group["lr"]
        return [group["initial_lr"] * self.lr_lambdas[0](self.last_epoch) for group in groups]


def _groups(network: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and normalisation scales are not decayed. `finetune=` may give layers other rates."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return by_rate(groups, lr)


def _scheduled(
    optimizer: optim.Optimizer, total_steps: int, warmup_share: float, decay: Decay
) -> OptimizerLRSchedulerConfig:
    if total_steps < 1:
        raise UserError(
            "The loader has no length, and the schedule needs one. Set trainer.max_steps."
        )
    scheduler = _Schedule(
        optimizer, lambda step: rate_factor(step, total_steps, warmup_share, decay)
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
