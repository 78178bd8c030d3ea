"""Open arrays without running any pickled code, and map them where the format allows."""

import gzip
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stoker.errors import UserError

SUFFIXES = (".npy", ".npz", ".pt", ".pth")
_IDX = re.compile(r".*idx[0-9]-ubyte(\.gz)?")  # As MNIST is published.


@dataclass
class StoredArray:
    """It pickles as its place, since a memory map would be sent to workers by value."""

    path: Path
    key: str | None  # None in a file that holds one array.

    def __str__(self) -> str:
        return f"{self.path}" if self.key is None else f"{self.path}[{self.key}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredArray, (self.path, self.key)

    @cached_property
    def values(self) -> np.ndarray:
        with _reading(self.path):
            if _IDX.fullmatch(self.path.name):
                return _idx_values(self.path)
            if self.path.suffix.lower() == ".npy":
                return np.asarray(np.load(self.path, mmap_mode="r"))
            if self.path.suffix.lower() == ".npz":  # A zip file cannot be mapped.
                with np.load(self.path) as archive:
                    return archive[self.key]
            tensor = _tensors(self.path)[self.key].detach()
            return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def load_into_memory(self, limit: int | None = None) -> int:
        if limit is not None and self.nbytes > limit:
            return 0
        self.values = np.array(self.values)
        return self.nbytes

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def is_array_file(path: str) -> bool:
    """Whether a file's name is that of arrays."""
    return path.lower().endswith(SUFFIXES) or _IDX.fullmatch(path) is not None


def arrays_in(path: Path) -> list[StoredArray]:
    """The arrays of a file, by name."""
    suffix = path.suffix.lower()
    if _IDX.fullmatch(path.name):
        return [StoredArray(path, None)]
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is not an array file. Give one of {', '.join(SUFFIXES)}.")
    with _reading(path):
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [StoredArray(path, name.removesuffix(".npy")) for name in archive.namelist()]
        return [StoredArray(path, key) for key in ([None] if suffix == ".npy" else _tensors(path))]


def _idx_values(path: Path) -> np.ndarray:
    """Two zeros, the type, the number of axes, their sizes, and then the values."""
    data = path.read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if data[:3] != b"\0\0\x08" or len(data) < 4:
        raise ValueError("it is no idx file of bytes")
    shape = np.frombuffer(data, ">u4", data[3], 4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _tensors(path: Path) -> dict[str | None, torch.Tensor]:
    stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {key or None: tensor for key, tensor in _flat(stored, "")}


def _flat(value: Any, key: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, list | tuple):  # Named as numpy.savez would name them.
        value = {f"arr_{at}": item for at, item in enumerate(value)}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}/{name}".lstrip("/"))
    elif isinstance(value, torch.Tensor):
        yield key, value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
    ) as error:
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, pickle.UnpicklingError) or "pickle" in cause or "objects" in cause:
            cause = "it holds pickled objects, which could run code, or is no array file"
        raise UserError(
            f"{path} cannot be read: {cause}. Save it again, as plain arrays or tensors."
        ) from error
