"""What a reader finds: the images of each split, and the name of each one's class."""

import io
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, pairwise
from pathlib import Path
from stat import S_ISLNK
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.images.decode import decode, decode_file, reduced
from stoker.loading.cache import Entry, change_times, fingerprint
from stoker.samples.left_out import LeftOut
from stoker.samples.table import Record, Table

_SEPARATOR = os.fsencode(os.sep)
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


def common_folder(folders: list[str]) -> str:
    """The innermost that holds them all. It is empty if none does, as on two drives."""
    with suppress(ValueError):
        return os.path.commonpath(folders)
    return ""


class _Stamps(NamedTuple):
    files: str  # Changes with any path, size or time.
    changed: str
    inodes: np.ndarray
    names: np.ndarray  # A hash of each file's real name and its size.
    folder_numbers: np.ndarray  # Each file's place in `folders`.
    folders: list[str]  # Real paths.


class Files:
    """Image files. The paths are one block of bytes: forked workers would copy a list of them."""

    def __init__(self, paths: Sequence[str]) -> None:
        joined = os.fsencode("\0".join([*paths, ""]))
        ends = np.flatnonzero(np.frombuffer(joined, np.uint8) == 0)
        self._paths = joined.replace(b"\0", b"")
        self._offsets = np.concatenate([[0], ends - np.arange(len(ends))])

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
        return self._stamps.files

    def change_times(self) -> str:
        return self._stamps.changed

    def inodes(self) -> np.ndarray:
        """A short hash of each file's number, which goes with it when it is renamed."""
        return self._stamps.inodes

    def folders(self) -> list[str]:
        """The real folders that the files lie in."""
        return self._stamps.folders

    def folder(self, rows: np.ndarray | None = None) -> str:
        """The innermost real folder that holds these files, or all."""
        stamps = self._stamps
        numbers = stamps.folder_numbers if rows is None else stamps.folder_numbers[rows]
        return common_folder([stamps.folders[n] for n in np.flatnonzero(np.bincount(numbers))])

    def keys(self, start: str) -> np.ndarray:
        """A hash of each file's size, and of its real path from the folder `start`."""
        stamps = self._stamps
        inside = (
            os.fsencode((own + os.sep).removeprefix(start + os.sep)) for own in stamps.folders
        )
        folders = [xxh3_64_intdigest(path.replace(b"\\", b"/")) for path in inside]
        return stamps.names ^ np.array(folders, np.uint64)[stamps.folder_numbers]

    @cached_property
    def _stamps(self) -> _Stamps:
        values, paths = array("q"), self._paths
        folders: dict[bytes, int] = defaultdict(count().__next__)
        for start, stop in pairwise(self._offsets.data):
            try:
                stat = os.lstat(path := paths[start:stop])
                if S_ISLNK(stat.st_mode):
                    stat, path = os.stat(path), os.path.realpath(path)
            except OSError:
                stat = _ABSENT  # Reading it will give the reason.
            folder, _, name = path.rpartition(_SEPARATOR)
            size, times = stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns)
            key = xxh3_64_intdigest(name, size) >> 1
            values.fromlist([size, *times, stat.st_ino % 65521, key, folders[folder]])
        table = np.asarray(values).reshape(-1, 6)
        return _Stamps(
            fingerprint(paths, self._offsets.tobytes(), table[:, :2].tobytes()),
            fingerprint(table[:, 2].tobytes()),
            table[:, 3].astype(np.uint16),
            table[:, 4].astype(np.uint64),
            table[:, 5].astype(np.int32),
            [os.fsdecode(os.path.realpath(folder)) for folder in folders],
        )


@dataclass(frozen=True)
class Encoded:
    """Image files that were held in a table, and have been copied end to end."""

    entry: Entry
    tables: list[Path]
    identity: str

    def __len__(self) -> int:
        return self.entry.rows

    def name(self, row: int) -> str:
        more = " and the files after it" if self.tables[1:] else ""
        return f"{self.tables[0]}{more}, row {row + 1}"

    def encoded(self, row: int) -> bytes:
        return self.entry[row].tobytes()

    def read(self, row: int, store_size: int | None, max_megapixels: float) -> np.ndarray:
        return decode_file(io.BytesIO(self.encoded(row)), store_size, max_megapixels)

    def fingerprint(self) -> str:
        return self.identity

    def change_times(self) -> list[int]:
        return change_times(self.tables)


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
    rows: np.ndarray | None = None  # Those of `source` that have the `labels`, if not all do.
    groups: Sequence[str] | None = None  # Each sample's cell in `group_column`.
    group_column: str = ""
    label_columns: Sequence[str] = ()
    left_out: LeftOut = field(default_factory=LeftOut)
    has_class_folders: bool = False
    is_list: bool = False
    paths: list[str] = field(
        default_factory=list
    )  # Those of a list's files, until they are cached.
    input_rows: list[tuple[Table, Record]] = field(default_factory=list)  # Of a list to predict on.

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def label_names(self) -> list[str]:
        return list(dict.fromkeys(self.labels or ()))


@dataclass
class Found:
    """What a reader returns: each split's images and labels."""

    name: str
    splits: dict[str, Listing]
    classes: list[str] | None = None  # Only where the data fixes their order.
    sample_note: str | None = None  # Why a generated sample stands in, and how to get real data.
    class_names: dict[str, str] = field(default_factory=dict)  # For numbered labels, in order.
