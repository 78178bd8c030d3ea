"""Muon for convolutions, as in Keller Jordan's cifar10-airbench. torch's takes only matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

# Three rounds of this quintic bring most singular values near 1, which is near enough.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 3


class Muon(Optimizer):
    """Nesterov SGD, in which a group marked `orthogonal` takes steps that are made so.

    Those weights also keep a fixed length, and so need no decay.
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
    """Nearly the nearest orthogonal matrix, by the Newton-Schulz iteration."""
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
