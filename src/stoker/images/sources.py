"""What a reader finds: the images of each split, and the name of each one's class."""

import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from stoker.images.decode import decode, reduced
from stoker.loading.cache import fingerprint

_ABSENT: Any = SimpleNamespace(st_size=0, st_mtime_ns=0, st_ctime_ns=0, st_ino=0)


class Source(Protocol):
    """Images by row. One that reads files also has `change_times`, for the cache to go by."""

    def __len__(self) -> int: ...

    def name(self, row: int) -> str:
        """What to call this image in a message."""

    def read(self, row: int, store_size: int | None, max_megapixels: float) -> np.ndarray:
        """HWC, 8-bit RGB. Raises `Unreadable`."""

    def fingerprint(self) -> str:
        """Changes whenever the images do."""


def change_times_of(source: Source) -> object:
    """When a source's files last changed, if it has files."""
    return source.change_times() if hasattr(source, "change_times") else None


class Files:
    """Image files. The paths are one block of bytes: forked workers would copy a list of them."""

    def __init__(self, paths: Sequence[str]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._paths = b"".join(encoded)
        self._offsets = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def name(self, row: int) -> str:
        return os.fsdecode(self._paths[self._offsets[row] : self._offsets[row + 1]])

    def read(self, row: int, store_size: int | None, max_megapixels: float) -> np.ndarray:
        return decode(self.name(row), store_size, max_megapixels)

    def encoded(self, row: int) -> bytes:
        with open(self.name(row), "rb") as file:
            return file.read()

    def fingerprint(self) -> str:
        return self._stamps[0]

    def change_times(self) -> str:
        return self._stamps[1]

    def inodes(self) -> np.ndarray:
        """A short hash of each file's number, which goes with it when it is renamed."""
        return self._stamps[2]

    @cached_property
    def _stamps(self) -> tuple[str, str, np.ndarray]:
        stamps, changed, inodes = array("q"), array("q"), array("H")
        for start, stop in pairwise(self._offsets.data):
            try:
                stat = os.stat(self._paths[start:stop])
            except OSError:
                stat = _ABSENT  # Reading it will give the reason.
            stamps.extend((stat.st_size, stat.st_mtime_ns))
            changed.append(stat.st_ctime_ns)
            inodes.append(stat.st_ino % 65521)
        files = fingerprint(self._paths, self._offsets.tobytes(), stamps.tobytes())
        return files, fingerprint(changed.tobytes()), np.frombuffer(inodes, np.uint16)


@dataclass
class Arrays:
    """Images that are already decoded, as NHWC."""

    pixels: np.ndarray
    title: str
    identity: str

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, row: int) -> str:
        return f"{self.title}, image {row}"

    def read(self, row: int, store_size: int | None, max_megapixels: float) -> np.ndarray:
        return reduced(self.pixels[row], store_size)

    def fingerprint(self) -> str:
        return self.identity


@dataclass
class Listing:
    """One split, as it was found."""

    where: str
    source: Source
    labels: Sequence[str] | None  # None if the split has no labels.
    bad_lines: list[str] = field(default_factory=list)  # Samples that never became a row.


@dataclass
class Found:
    """What a reader returns: each split's images and labels."""

    name: str
    splits: dict[str, Listing]
    classes: list[str] | None = None  # Only where the data fixes their order.
    sample_note: str | None = None  # Why a generated sample stands in, and how to get real data.
