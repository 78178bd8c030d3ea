"""Reusable memory for batches. A buffer is reused once nothing refers to it.

The OS zeroes new memory page by page, which takes longer than making a batch in that memory.

In a worker process, the buffers are shared memory. torch creates new shared memory for every tensor
and passes it through a socket, which for images takes longer than augmenting them.
"""

import io
import math
import os
import pickle
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from stoker.core.patches import collate_with

_ALIGNMENT = 64  # A cache line.

# The first byte of a buffer's header is 1 while the main process uses the buffer.
_HEADER = 64
_LEAST_BYTES = 1 << 16  # Smaller tensors are sent through the pipe.
# The position of a tensor in its batch, and the number of the buffer for that position.
_Key = tuple[int, int]

# The buffers of each worker, by process id. These references keep the buffers mapped.
_mapped: defaultdict[int, dict[_Key, torch.Tensor]] = defaultdict(dict)
_serving: "Ring | None" = None


def local_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return uninitialised memory, as `np.empty` does. The array is safe to keep indefinitely."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    spare = _spare_blocks(nbytes)
    try:
        # Take the most recent block, which may still be in the CPU's cache.
        block = spare.pop()
    except IndexError:
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        block = padded[-padded.ctypes.data % _ALIGNMENT :][:nbytes].data
    flat = np.frombuffer(block, dtype)  # Every view keeps this array alive.
    weakref.finalize(flat, spare.append, block)
    return flat.reshape(shape)


@lru_cache(maxsize=6)
def _spare_blocks(nbytes: int) -> deque[memoryview]:
    return deque(maxlen=4)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return memory for one tensor of a batch. In a worker process, this is shared memory."""
    taken = _serving.take(math.prod(shape) * np.dtype(dtype).itemsize) if _serving else None
    return local_empty(shape, dtype) if taken is None else taken.view(dtype).reshape(shape)


@dataclass
class _Buffer:
    memory: torch.Tensor
    # True once the buffer has been sent to the main process.
    is_mapped: bool = False
    # A weak reference to the array through which the worker writes to the buffer.
    in_worker: Callable[[], object] = lambda: None

    @property
    def is_free(self) -> bool:
        return self.in_worker() is None and not self.memory.numpy()[0]


class Ring:
    """The shared buffers of one worker, with up to `limit` for each large tensor of a batch."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffers: dict[_Key, _Buffer] = {}
        self._parts = count()
        # The buffers of the current batch, by address.
        self._taken: dict[int, _Key] = {}

    def parcel(self, make: Callable[[], Any], serves_fields: bool) -> Any:
        """Make a batch, and return an object that unpickles as that batch in the main process."""
        global _serving
        self._parts, self._taken, _serving = count(), {}, self if serves_fields else None
        pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.ring, pickler.loans = self, {}
        pickler.dump(make())
        for key in pickler.loans:
            self._buffers[key].memory.numpy()[0] = self._buffers[key].is_mapped = True
        return _Call(pickle.loads, file.getvalue())

    def take(self, nbytes: int) -> np.ndarray | None:
        """Return a free buffer, or None if the tensor is small or every buffer is still in use."""
        if nbytes < _LEAST_BYTES:
            return None
        part, known = next(self._parts), self._buffers
        keys = ((part, number) for number in range(self.limit))
        if (key := next((k for k in keys if k not in known or known[k].is_free), None)) is None:
            return None
        if key not in known or len(known[key].memory) < _HEADER + nbytes:
            known[key] = _Buffer(torch.zeros(_HEADER + nbytes, dtype=torch.uint8).share_memory_())
        array = known[key].memory[_HEADER:][:nbytes].numpy()  # Every view keeps this array alive.
        known[key].in_worker, self._taken[array.ctypes.data] = weakref.ref(array), key
        return array

    def collate(self, samples: Any) -> Any:
        """Collate as `default_collate` does, but stack tensors directly into the buffers."""
        return collate_with(samples, self._stack)

    def loan_of(self, storage: torch.Tensor, loans: dict[_Key, "_Call"]) -> "_Call | None":
        """Return an object that unpickles as the bytes of `storage`, or None if torch must send it.

        The bytes are copied into a buffer unless they are already in one.
        """
        address = storage.data_ptr()
        if address not in self._taken:
            if storage.is_shared() or (array := self.take(len(storage))) is None:
                return None
            address = torch.from_numpy(array).copy_(storage).data_ptr()
        buffer = self._buffers[key := self._taken[address]]
        memory = None if buffer.is_mapped else buffer.memory
        return loans.setdefault(key, _Call(_borrow, os.getpid(), key, memory))

    def _stack(self, tensors: list[Any]) -> torch.Tensor | None:
        first = tensors[0]
        if not all(_is_plain(tensor) and tensor.dtype == first.dtype for tensor in tensors):
            return None
        if (array := self.take(nbytes := len(tensors) * first.nbytes)) is None:
            return torch.stack(tensors) if nbytes < _LEAST_BYTES else None
        out = torch.from_numpy(array).view(first.dtype).view(len(tensors), *first.shape)
        return torch.stack(tensors, out=out)


def forget(worker: int) -> None:
    """Release the buffers of a worker that has ended. Batches that are in use stay valid."""
    _mapped.pop(worker, None)


class _Call:
    """An object that unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


class _Pickler(ForkingPickler):
    ring: Ring
    loans: dict[_Key, _Call]

    def reducer_override(self, tensor: Any) -> Any:
        """Pickle a tensor through a buffer. Partial views and unusual tensors are left to torch."""
        if not _is_plain(tensor) or not 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
            return NotImplemented
        storage = tensor.as_strided([tensor.numel()], [1], 0).view(torch.uint8)
        is_small = tensor.nbytes < _LEAST_BYTES
        sent = bytearray(storage.numpy()) if is_small else self.ring.loan_of(storage, self.loans)
        form = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return NotImplemented if sent is None else (_as_tensor, (sent, tensor.nbytes, *form))


def _as_tensor(memory: Any, nbytes: int, dtype: torch.dtype, *form: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=nbytes // dtype.itemsize).as_strided(*form)


def _borrow(worker: int, key: _Key, memory: torch.Tensor | None) -> np.ndarray:
    if memory is not None:
        _mapped[worker][key] = memory
    whole = _mapped[worker][key].numpy()
    # Every tensor that is made from this array keeps the array alive.
    array = whole[_HEADER:]
    weakref.finalize(array, _give_back, whole, os.getpid()).atexit = False
    return array


def _give_back(buffer: np.ndarray, borrower: int) -> None:
    if os.getpid() == borrower:  # A forked child has only a copy of the tensor.
        buffer[0] = 0


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or not tensor.is_cpu:
        return False
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad or is_lazy)
