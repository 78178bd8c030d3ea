"""Optimisers, each with a learning rate that warms up and then decays towards zero."""

import math
from itertools import zip_longest
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, Lt
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn, optim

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
    """Build SGD with Nesterov momentum, and its learning rate schedule (`optim=sgd`).

    The module passes the first two arguments. The others come from `conf/optim/sgd.yaml`.

    Args:
        network: The network to train. Frozen weights are left out.
        total_steps: The number of optimiser steps in the whole run.
        lr: The peak learning rate.
        momentum: The momentum. With 0, this is plain SGD.
        weight_decay: The weight decay. It does not apply to biases or normalisation scales.
        warmup_share: The fraction of the steps in which the learning rate rises to its peak.
        decay: The shape of the learning rate's decay after the warm-up.
    """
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
    """Build AdamW and its learning rate schedule, for `optim=adamw` and the presets based on it."""
    # The fused implementation updates the weights in one pass, which matters when steps are short.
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
    """Build Muon for the convolutions, with SGD for the biases and the head (`optim=muon`)."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    plain = {"momentum": 0.85, "weight_decay": weight_decay}
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 2], "orthogonal": True},
        {"params": [p for p in trained if p.ndim == 2], "lr": head_lr, **plain},
        {"params": [p for p in trained if p.ndim < 2], "lr": bias_lr, **plain},
    ]
    return _scheduled(Muon(by_rate(groups, lr), lr, momentum), total_steps, warmup_share, decay)


def rate_factor(step: int, total_steps: int, warmup_share: float, decay: Decay) -> float:
    """Return the learning rate at a step, as a fraction of the peak learning rate.

    The fraction is above zero at both the first step and the last, so no step is wasted.
    """
    warmup = round(total_steps * warmup_share)
    if step < warmup:
        return (step + 1) / warmup
    done = min(1.0, (step - warmup) / max(1, total_steps - warmup))
    return 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2


class _Schedule(optim.lr_scheduler.LambdaLR):
    """A `LambdaLR` that lets callbacks add parameter groups and change learning rates.

    The new learning rate becomes the group's peak. Lightning's `BaseFinetuning` adds groups and its
    `LearningRateFinder` changes learning rates, but `LambdaLR` supports neither.
    """

    def get_lr(self) -> list[float | Tensor]:
        groups = self.optimizer.param_groups
        if self.last_epoch > 0:
            for group, scheduled in zip_longest(groups, self.get_last_lr()):
                if group["lr"] != scheduled:
                    group["initial_lr"] = group["lr"]
        return [group["initial_lr"] * self.lr_lambdas[0](self.last_epoch) for group in groups]


def _groups(network: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Group the trainable weights, with no weight decay for biases and normalisation scales.

    `by_rate` splits the groups further if `finetune=` gives layers different learning rates.
    """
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
