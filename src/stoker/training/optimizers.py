"""Optimisers: learning rates by layer, `torch.optim` classes with schedulers, and Muon."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from stoker.core.errors import UserError
from stoker.core.patches import allow_gradient_clipping as allow_gradient_clipping

# Three iterations of this quintic bring most singular values close enough to 1.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 3


def by_rate(groups: list[dict[str, Any]], lr: float) -> list[dict[str, Any]]:
    """Split an optimiser's parameter groups so that each layer gets its fine-tuning learning rate.

    `finetune=gradual` gives each weight a multiplier for the learning rate. Weights that have no
    multiplier keep the learning rate of their group.

    Args:
        groups: Parameter groups, as `torch.optim` takes them.
        lr: The learning rate for groups that have no "lr" entry.

    Returns:
        One group for each multiplier in each original group, with the group's other settings.

    Example:
        >>> groups = by_rate([{"params": network.parameters()}], lr=1e-3)
        >>> optimizer = torch.optim.AdamW(groups)
    """
    divided: list[dict[str, Any]] = []
    for group in groups:
        by_scale: dict[float, list[nn.Parameter]] = {}
        for weight in group["params"]:
            by_scale.setdefault(getattr(weight, "rate_scale", 1), []).append(weight)
        rate = group.get("lr", lr)
        parts = [
            group | {"params": weights, "lr": rate * scale} for scale, weights in by_scale.items()
        ]
        divided += parts or [group]
    return divided


@dataclass(frozen=True)
class TorchOptim:
    """A factory for a `torch.optim` optimiser and an optional scheduler.

    Call it in `configure_optimizers`, and return the result.
    """

    optimizer: partial[Optimizer]
    scheduler: partial[Any] | None
    # "step" or "epoch". None selects the usual interval for the scheduler.
    interval: str | None
    # The metric that `ReduceLROnPlateau` monitors, in the direction that `mode` gives.
    metric: str | None
    mode: str

    def __call__(self, network: nn.Module | Iterable[Any], total_steps: int | None = None) -> Any:
        if isinstance(network, nn.Module):
            network = [weight for weight in network.parameters() if weight.requires_grad]
            if lr := self.optimizer.keywords.get("lr"):
                network = by_rate([{"params": network}], lr)
        try:
            optimizer = self.optimizer(network)
            if self.scheduler is None:
                return {"optimizer": optimizer}
            schedule = self._schedule(self.scheduler, optimizer, total_steps)
        except (TypeError, ValueError) as error:
            raise UserError(f"The settings under `optim` do not work: {error}") from error
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _schedule(
        self, make: partial[Any], optimizer: Optimizer, total_steps: int | None
    ) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        config: dict[str, Any] = {"interval": "epoch"}
        if make.func is lr_scheduler.ReduceLROnPlateau:
            if self.metric is None:
                raise ValueError("ReduceLROnPlateau needs a metric to watch. Set monitor.metric.")
            defaults["mode"], config["monitor"] = self.mode, self.metric
        if make.func is lr_scheduler.OneCycleLR:
            defaults["max_lr"] = [group["lr"] for group in optimizer.param_groups]
            if "epochs" not in make.keywords:
                defaults["total_steps"] = total_steps
        if make.func in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR):
            config["interval"] = "step"
        config["interval"] = self.interval or config["interval"]
        return config | {"scheduler": make(optimizer, **(defaults | make.keywords))}


class Muon(Optimizer):
    """Nesterov SGD that orthogonalises the updates of selected parameter groups.

    The weights of those groups are also rescaled to a fixed norm, so they need no weight decay.

    Args:
        groups: Parameter groups. Set `"orthogonal": True` on the groups to orthogonalise, whose
            weights must have at least two dimensions. A group may also set "lr", "momentum" and
            "weight_decay".
        lr: The default learning rate.
        momentum: The default momentum.

    Example:
        >>> groups = [{"params": [conv.weight], "orthogonal": True}, {"params": [conv.bias]}]
        >>> optimizer = Muon(groups, lr=0.1, momentum=0.6)
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": 0.0, "orthogonal": False}
        super().__init__(groups, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, group)
        return loss

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        gradient, state = weight.grad, self.state[weight]
        if group["weight_decay"]:
            gradient = gradient.add(weight, alpha=group["weight_decay"])
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul_(group["momentum"]).add_(gradient)
        step = gradient.add(velocity, alpha=group["momentum"])
        if group["orthogonal"]:
            weight.mul_(len(weight) ** 0.5 / weight.norm())
            step = orthogonalised(step.flatten(1)).view(weight.shape)
        weight.sub_(step, alpha=group["lr"])


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Approximate the nearest orthogonal matrix, by the Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    result = matrix / (matrix.norm() + 1e-7)
    result = result.bfloat16() if result.is_cuda else result
    for _ in range(_ROUNDS):
        gram = result @ result.T
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.addmm(result, factor, result, beta=linear)
    return result.to(matrix.dtype)
