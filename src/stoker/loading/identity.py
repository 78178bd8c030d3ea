"""A digest of an object's code and settings that is the same in every process."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from stoker.loading.stamps import stamp
from stoker.samples.digests import digest_of

_PLAIN = (str, bytes, int, float, complex, type(None), range, np.generic, os.PathLike)
_MAX_DEPTH = 8


def identity_of(*values: Any) -> str:
    """It changes with the values, with the code of their classes, and with any files they name."""
    parts = [*_parts(values, 0, set())]
    paths = (os.fspath(part) for part in parts if isinstance(part, str | os.PathLike))
    files = [path for path in paths if len(path) < 4096 and "\0" not in path]
    return digest_of(*parts, stamp(files))


def _parts(value: Any, depth: int, seen: set[Any]) -> Iterator[Any]:
    """A `repr` would not do: that of an array shows only its ends, and others hold an address."""
    if isinstance(value, _PLAIN):
        yield value
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield from (
            value.shape,
            value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy(),
        )
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufcmM":
        yield from (value.shape, value.dtype.str, value)
    elif isinstance(value, type):
        if value not in seen:
            seen.add(value)
            yield from map(_source_of, value.__mro__[:-1])
    elif depth < _MAX_DEPTH and not isinstance(value, ModuleType):
        for part in _contents(value):
            yield from _parts(part, depth + 1, seen)


def _contents(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(item for item in map(repr, value) if " at 0x" not in item)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, cells
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    shown = None
    with suppress(TypeError):  # What a pickle would hold leaves out any caches and open files.
        shown = value.__getstate__()
    shown = repr(value) if shown is None else shown
    return type(value), "" if isinstance(shown, str) and " at 0x" in shown else shown


def _source_of(kind: type) -> bytes:
    with suppress(OSError, TypeError):  # It is built in, or was typed at a prompt.
        return inspect.getsource(kind).encode()
    return kind.__qualname__.encode()
