"""Values on a device: their scale, and their gaps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.samples.values import needs_float64


class Scale:
    """Between values in their own units and the standardised ones that a network gives.

    It is no buffer, as converting a module's weights to another precision would round it too.
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        dtype = torch.float64 if needs_float64(mean, std) else torch.float32
        self.mean, self.std = torch.tensor([mean, std], dtype=dtype)

    def restored(self, outputs: Tensor) -> Tensor:
        mean, std = self._beside(outputs)
        return outputs * std + mean

    def standardised(self, values: Tensor) -> Tensor:
        mean, std = self._beside(values)
        return (values - mean) / std

    def _beside(self, tensor: Tensor) -> list[Tensor]:
        dtype = torch.float32 if tensor.is_mps else None  # Apple's GPU has no float64.
        return [
            scale.to(tensor.device, dtype, non_blocking=True) for scale in (self.mean, self.std)
        ]


def with_all_digits(values: Tensor) -> Tensor:
    """As float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()


def loss_without_gaps(
    loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor
) -> Tensor:
    """A loss that is a mean over values, taken over those whose target is not NaN."""
    is_gap = targets.isnan()
    mean = loss(outputs.masked_fill(is_gap, 0), targets.masked_fill(is_gap, 0))
    return mean / (1 - is_gap.float().mean())
