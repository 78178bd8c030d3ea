"""Memory for batches, used again once nothing refers to it.

The OS zeroes fresh memory page by page, which takes longer than making a batch in it.
"""

import math
import weakref
from collections import deque
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # A cache line.


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.empty`. The array, and any view or tensor of it, may be kept for ever."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    spare = _spare_blocks(nbytes)
    try:
        block = spare.pop()  # The latest, which the CPU's cache may still hold.
    except IndexError:
        padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        block = padded[-padded.ctypes.data % _ALIGNMENT :][:nbytes].data
    flat = np.frombuffer(block, dtype)  # Every view keeps this array alive.
    weakref.finalize(flat, spare.append, block)
    return flat.reshape(shape)


@lru_cache(maxsize=6)
def _spare_blocks(nbytes: int) -> deque[memoryview]:
    return deque(maxlen=4)
