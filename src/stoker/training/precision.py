"""Where Lightning's and CUDA's number formats would change a result unasked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins import Precision

from stoker.errors import UserError
from stoker.loading.batch import Batch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32, to which cuDNN rounds the inputs of convolutions by default."""
    allowed = device.type == "cuda" and torch.backends.cudnn.allow_tf32
    try:
        if allowed:
            torch.backends.cudnn.allow_tf32 = False
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if allowed:
            torch.backends.cudnn.allow_tf32 = True


def keep_batch_seeds(plugin: Precision) -> None:
    """For `bf16-true` and its like, Lightning rebuilds each dict, without a `Batch`'s seed."""
    convert = plugin.convert_input

    def convert_input(data: Any) -> Any:
        converted = convert(data)
        if isinstance(data, Batch) and converted is not data:
            vars(converted).update(vars(data))
        return converted

    plugin.convert_input = convert_input  # type: ignore[method-assign]


def refuse_half_precision(precision: str, what: str) -> None:
    """For what three digits would spoil."""
    if precision.endswith("16-true"):
        raise UserError(
            f"trainer.precision={precision} keeps too few digits for {what}. "
            f"Pass trainer.precision={precision.replace('true', 'mixed')}."
        )
