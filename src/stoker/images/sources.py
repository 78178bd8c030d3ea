"""Where images come from: files, the cells of a table, or an array."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stoker.images.bands import decode_bands
from stoker.images.decode import AS_VIEWED, decode_file, frame_of, look_at, open_image, reduced
from stoker.images.depth import Levels
from stoker.images.tiff import read_tiff
from stoker.loading.cache import Entry
from stoker.loading.stamps import stamp

_SEPARATOR = os.fsencode(os.sep)


class Source:
    """Images by row. A subclass gives their files as `encoded`, or has a `read` of its own."""

    def __len__(self) -> int:
        raise NotImplementedError

    def name(self, row: int) -> str:
        """What to call this image in a message."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Return a value that is quick to get and changes with the images, if there is one."""
        return None

    @property
    def place(self) -> str:
        """Where the images are, for messages and for the name of their cache entry."""
        return self.name(0).rpartition(", ")[0] or self.name(0)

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
        """HWC, 8-bit RGB, or uint16 if `levels` keep the full depth. Raises `Unreadable`."""
        with self.open(row) as file:
            return (decode_bands if levels.full_depth else decode_file)(
                file, store_size, max_megapixels, levels
            )

    def frame(self, row: int, levels: Levels) -> tuple[int, int, int]:
        """The height, width and EXIF orientation of an image that is known to be readable."""
        if self.holds_pixels:
            height, width, _ = self.read(row, None, math.inf).shape
            return height, width, 1
        with self.open(row) as file:
            is_deep = levels.full_depth
            pages = levels.channels if is_deep else None
            if tiff := read_tiff(file, math.inf, pages, levels.obeys_tiff_tags, not is_deep):
                return tiff.values.shape[0], tiff.values.shape[1], tiff.orientation
            return look_at(file, math.inf, frame_of)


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

    @property
    def place(self) -> str:
        return common_folder(self.folders)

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
