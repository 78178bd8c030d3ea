"""Where Lightning's and CUDA's number formats would change a result unasked."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from stoker.errors import UserError


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32, to which cuDNN rounds the inputs of convolutions by default."""
    with without_tf32() if device.type == "cuda" else nullcontext():  # noqa: SIM117
        with torch.autocast(device.type, enabled=False):
            yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """torch has an old flag and new ones, and raises on reading the old if they disagree."""
    cudnn: Any = torch.backends.cudnn
    before, was_allowed = {op: op.fp32_precision for op in (cudnn.conv, cudnn.rnn)}, False
    with suppress(RuntimeError):
        was_allowed = cudnn.allow_tf32
    try:
        if was_allowed:
            cudnn.allow_tf32 = False
        for op in before:
            op.fp32_precision = "ieee"
        yield
    finally:
        if was_allowed:
            cudnn.allow_tf32 = True
        for op, precision in before.items():
            op.fp32_precision = precision


def refuse_half_precision(precision: str, what: str) -> None:
    """For what three digits would spoil."""
    if precision.endswith("16-true"):
        raise UserError(
            f"trainer.precision={precision} keeps too few digits for {what}. "
            f"Pass trainer.precision={precision.replace('true', 'mixed')}."
        )
