"""Tell whether a Dataset has changed, and so whether a worker's copy of it still stands for it."""

import io
import pickle
import random
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from stoker.private import tensor_version

_GLOBAL_VALUES = (bool, int, float, str, tuple, list, dict, set, np.ndarray, torch.Tensor)


def snapshot(value: object) -> int | None:
    """A digest of all that a value holds, and of the global variables that its methods name.

    It is good within this process only. It is None if the value holds something that no copy could
    share, such as an open file, a connection or a lock.
    """
    sink = _Digest()
    try:
        _Pickler(sink, protocol=5).dump(value)
    except Exception:  # Pickling runs the user's code, which may raise anything.
        return None
    return sink.digest.intdigest()


class _Digest(io.RawIOBase):
    def __init__(self) -> None:
        self.digest = xxh3_64()

    def write(self, data: Any) -> int:
        self.digest.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        return 0


class _Pickler(pickle.Pickler):
    """What it writes is never loaded, so each thing is replaced by what shows a change in it."""

    def reducer_override(self, value: Any) -> Any:
        shown: Any
        if value is tuple:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            shown = id(value), tensor_version(value)
        elif isinstance(value, np.ndarray) and _is_mapped(value):
            shown = value.shape, value.ctypes.data
        elif isinstance(value, type):
            shown = _class_state(value) if hasattr(value, "__getitem__") else id(value)
        elif isinstance(value, FunctionType):
            return tuple, ((id(value),),), _function_state(value)
        elif isinstance(value, ModuleType):
            shown = id(value)
        elif hasattr(type(value), "set_random_state"):  # The loader seeds albumentations itself.
            shown = id(value), repr(value)
        else:
            return NotImplemented
        return tuple, ((shown,),)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    return isinstance(array, np.memmap)


def _class_state(kind: type) -> list[Any]:
    """A Dataset's class attributes, and the global variables of its methods."""
    members = [
        value
        for base in kind.__mro__
        for name, value in vars(base).items()
        if name[:1] != "_" or name == "__getitem__"
    ]
    state = [_function_state(member) for member in members if isinstance(member, FunctionType)]
    return [id(kind), state, [member for member in members if isinstance(member, _GLOBAL_VALUES)]]


def _function_state(function: FunctionType) -> list[Any]:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [
        value
        for value in (*named, *enclosed)
        if isinstance(value, _GLOBAL_VALUES) or _is_generator(value)
    ]


def _is_generator(value: object) -> bool:
    return isinstance(value, random.Random | np.random.Generator | np.random.RandomState)
