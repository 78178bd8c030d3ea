"""What a reader finds: the images of each split, and the name of each one's class."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stoker.images.decode import AS_VIEWED, decode_file, open_image, reduced
from stoker.images.depth import Levels
from stoker.loading.cache import Entry
from stoker.loading.stamps import stamp
from stoker.samples.left_out import LeftOut
from stoker.samples.table import Record, Table

_SEPARATOR = os.fsencode(os.sep)


class Source:
    """Images by row. A subclass gives their files as `encoded`, or has a `read` of its own."""

    def __len__(self) -> int:
        raise NotImplementedError

    def name(self, row: int) -> str:
        """What to call this image in a message."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Quick to get, and changes whenever the images may have."""
        raise NotImplementedError

    @property
    def holds_pixels(self) -> bool:
        """Whether the images are stored decoded, so that there are no files."""
        return False

    def encoded(self, row: int) -> bytes:
        raise NotImplementedError

    def open(self, row: int) -> BinaryIO:
        return io.BytesIO(self.encoded(row))

    def read(
        self, row: int, store_size: int | None, max_megapixels: float, levels: Levels = AS_VIEWED
    ) -> np.ndarray:
        """HWC, 8-bit RGB. Raises `Unreadable`."""
        with self.open(row) as file:
            return decode_file(file, store_size, max_megapixels, levels)


Placed = tuple[Source, np.ndarray | None]  # A source, and each sample's row in it if they differ.


def common_folder(folders: list[str]) -> str:
    """The innermost that holds them all. It is empty if none does, as on two drives."""
    with suppress(ValueError):
        return os.path.commonpath(folders)
    return ""


class Files(Source):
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

    def open(self, row: int) -> BinaryIO:
        return open_image(self.name(row))

    def encoded(self, row: int) -> bytes:
        return Path(self.name(row)).read_bytes()

    def fingerprint(self) -> str:
        return stamp(self._every_path())

    @cached_property
    def folders(self) -> list[str]:
        """The real folders that the files lie in."""
        folders = dict.fromkeys(path.rpartition(_SEPARATOR)[0] for path in self._every_path())
        return [os.fsdecode(os.path.realpath(folder)) for folder in folders]

    def _every_path(self) -> list[bytes]:
        paths = self._paths
        return [paths[start:stop] for start, stop in pairwise(self._offsets.data)]


@dataclass(frozen=True)
class Encoded(Source):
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

    def fingerprint(self) -> str:
        return self.identity


@dataclass
class Arrays(Source):
    """Images that are already decoded, as NHWC."""

    pixels: np.ndarray
    title: str
    identity: str

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, row: int) -> str:
        return f"{self.title}, image {row}"

    @property
    def holds_pixels(self) -> bool:
        return True

    def read(self, row: int, store_size: int | None, *unused: object) -> np.ndarray:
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
    folds: Sequence[str] | None = None  # Likewise, in `fold_column`.
    fold_column: str = ""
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
