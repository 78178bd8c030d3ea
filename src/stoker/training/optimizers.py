"""Rates by layer, and a `torch.optim` class with its scheduler as the `optim` of a module."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from stoker.errors import UserError
from stoker.private import allow_gradient_clipping as allow_gradient_clipping


def by_rate(groups: list[dict[str, Any]], lr: float) -> list[dict[str, Any]]:
    """Divide an optimiser's groups by the share of `lr` that `finetune=` has given each weight."""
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
    """Call it in `configure_optimizers`, and return what it gives."""

    optimizer: partial[Optimizer]
    scheduler: partial[Any] | None
    interval: str | None  # `step` or `epoch`. None takes what is usual for the scheduler.
    metric: str | None  # With `mode`, what a plateau scheduler watches.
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

    def _schedule(self, make: partial[Any], optimizer: Optimizer, total_steps: int | None) -> Any:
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
