"""Shared memory for a worker's batches, used again once nothing refers to it.

torch makes new shared memory for each batch, and for images that takes longer than augmenting them.
"""

import os
import weakref
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch

from stoker.private import collate_with

_HEADER = 64  # Its first byte says whether the buffer is in use.
_LEAST_BYTES = 1 << 18  # Smaller tensors are left to torch.

# The buffers of each worker, by its process id. Holding them keeps them mapped in this process.
_mapped: defaultdict[int, dict[tuple[int, int], torch.Tensor]] = defaultdict(dict)


class SharedCollate:
    """`default_collate` for one worker, with up to `limit` buffers for each tensor of a batch."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}

    def __call__(self, samples: Any) -> Any:
        parts = count()
        return collate_with(samples, lambda tensors: self._stack(tensors, next(parts)))

    def _stack(self, tensors: list[Any], part: int) -> "_Loan | None":
        """None leaves them to torch, as when the user keeps so many batches that none is free."""
        first = tensors[0]
        if not all(_is_plain(tensor) and tensor.dtype == first.dtype for tensor in tensors):
            return None
        shape, nbytes = (len(tensors), *first.shape), len(tensors) * first.nbytes
        keys = ((part, number) for number in range(self.limit))
        key = next((k for k in keys if k not in self._buffers or not self._buffers[k][0]), None)
        if key is None or nbytes < _LEAST_BYTES:
            return None
        if key not in self._buffers or len(self._buffers[key]) < _HEADER + nbytes:
            self._buffers[key] = torch.zeros(_HEADER + nbytes, dtype=torch.uint8).share_memory_()
        buffer = self._buffers[key]
        torch.stack(tensors, out=buffer[_HEADER:][:nbytes].view(first.dtype).view(shape))
        buffer[0] = 1
        return _Loan(os.getpid(), key, buffer, nbytes, first.dtype, shape)


def forget(worker: int) -> None:
    """Let go of the buffers of a worker that has ended. Batches that are in use stay valid."""
    _mapped.pop(worker, None)


@dataclass
class _Loan:
    """It leaves a worker as this, and arrives as a tensor."""

    worker: int
    key: tuple[int, int]
    buffer: torch.Tensor
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, (vars(self),)


def _borrow(attributes: dict[str, Any]) -> torch.Tensor:
    loan = _Loan(**attributes)
    _mapped[loan.worker][loan.key] = loan.buffer
    array = loan.buffer[_HEADER:][: loan.nbytes].numpy()  # Every view keeps this array alive.
    weakref.finalize(array, _give_back, loan.buffer, os.getpid()).atexit = False
    return torch.from_numpy(array).view(loan.dtype).view(loan.shape)


def _give_back(buffer: torch.Tensor, borrower: int) -> None:
    if os.getpid() == borrower:  # A forked child has only a copy of the tensor.
        buffer.numpy()[0] = 0


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    return tensor.is_cpu and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
