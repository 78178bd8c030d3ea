"""Where images come from: files, the cells of a table, an array, or a list in Python."""

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image

from stoker.cache.entries import Entry
from stoker.cache.stamps import stamp
from stoker.core.errors import UserError
from stoker.core.paths import data_path
from stoker.images.bands import as_levels, decode_bands
from stoker.images.decode import (
    AS_VIEWED,
    Unreadable,
    decode,
    decode_file,
    frame_of,
    from_pillow,
    has_deep_colour,
    look_at,
    open_image,
    reduced,
)
from stoker.images.depth import PixelFormat, Range, to_bytes
from stoker.images.tiff import read_tiff

_SEPARATOR = os.fsencode(os.sep)

_CHANNELS = (1, 3, 4)


class Source:
    """The base class of a collection of images that are read by index.

    A subclass defines `__len__`, `name` and `encoded`. A source that stores decoded pixels
    overrides `read` and `holds_pixels` in place of `encoded`.

    Example:
        >>> class Blobs(Source):
        ...     def __init__(self, blobs):
        ...         self.blobs = blobs
        ...
        ...     def __len__(self):
        ...         return len(self.blobs)
        ...
        ...     def name(self, row):
        ...         return f"blobs, image {row}"
        ...
        ...     def encoded(self, row):
        ...         return self.blobs[row]
        >>> fields.Image(Blobs(jpeg_files_as_bytes))
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def name(self, row: int) -> str:
        """Return an image's name for messages."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Return a cheap value that changes whenever the images do, or None if there is none."""
        return None

    @property
    def place(self) -> str:
        """The location of the images, which names them in messages and in the cache."""
        return self.name(0).rpartition(", ")[0] or self.name(0)

    @property
    def holds_pixels(self) -> bool:
        """True if the images are stored as decoded pixels, and not as files."""
        return False

    def encoded(self, row: int) -> bytes:
        """Return the bytes of an image's file, such as a JPEG."""
        raise NotImplementedError

    def open(self, row: int) -> BinaryIO:
        """Return an image's file, opened for reading."""
        return io.BytesIO(self.encoded(row))

    def read(
        self,
        row: int,
        store_size: int | None,
        max_megapixels: float,
        levels: PixelFormat = AS_VIEWED,
    ) -> np.ndarray:
        """Decode an image to HWC `uint8` RGB, or to `uint16` if `levels.full_depth` is set.

        Raises:
            Unreadable: If the image is damaged, unsupported or too large.
        """
        with self.open(row) as file:
            return (decode_bands if levels.full_depth else decode_file)(
                file, store_size, max_megapixels, levels
            )

    def frame(self, row: int, levels: PixelFormat) -> tuple[int, int, int]:
        """Return the height, width and EXIF orientation of an image, which must be readable."""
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
    """Return the innermost folder that contains all these folders, or "" if there is none."""
    with suppress(ValueError):
        return os.path.commonpath(folders)
    return ""


class Files(Source):
    """A source of image files.

    The paths are stored as one block of bytes, because forked workers would copy a list of strings.

    Args:
        paths: The path of each image.

    Example:
        >>> source = Files(["/data/cat/1.jpg", "/data/dog/1.jpg"])
    """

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
        """The folders that contain the files, with symbolic links resolved."""
        folders = dict.fromkeys(path.rpartition(_SEPARATOR)[0] for path in self._every_path())
        return [os.fsdecode(os.path.realpath(folder)) for folder in folders]

    def _every_path(self) -> list[bytes]:
        paths = self._paths
        return [paths[start:stop] for start, stop in pairwise(self._offsets.data)]


@dataclass(frozen=True)
class Encoded(Source):
    """Image files that were embedded in a table, and have been copied into a cache entry."""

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


class InMemory(Source):
    """A source of one or more images that were passed in Python.

    Each is read as its file would be.
    """

    place = "a list in memory"

    def __init__(self, items: Any) -> None:
        is_one = isinstance(items, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
        is_one |= hasattr(items, "read") or getattr(items, "ndim", 4) < 4
        self.items = [_kept(item) for item in ([items] if is_one else items)]

    def __len__(self) -> int:
        return len(self.items)

    def name(self, row: int) -> str:
        return self.items[row] if isinstance(self.items[row], str) else f"Input {row}"

    def encoded(self, row: int) -> bytes:
        """Return an image as a file. Pixels become a TIFF, which keeps their depth and bands."""
        item = self.items[row]
        if isinstance(item, str | bytes):
            return Path(item).read_bytes() if isinstance(item, str) else item
        file = io.BytesIO()
        if isinstance(item, Image.Image):
            item.save(file, "TIFF")
        elif self._are_as_viewed or _is_plain(_as_array(item), has_unit_floats=False):
            _as_pillow(item, None).save(file, "TIFF")
        else:
            import tifffile

            values = _as_array(item)
            layout: Any = "contig" if values.ndim == 3 else None
            values = values.astype(np.float32) if values.itemsize == 8 else values  # For Pillow.
            photometric: Any = "rgb" if values.shape[2:] == (3,) else "minisblack"
            tifffile.imwrite(file, values, photometric=photometric, planarconfig=layout)
        return file.getvalue()

    def frame(self, row: int, levels: PixelFormat) -> tuple[int, int, int]:
        if isinstance(item := self.items[row], str | bytes):
            return super().frame(row, levels)
        if isinstance(item, Image.Image):
            return frame_of(item)
        height, width = _as_array(item).shape[:2]
        return height, width, 1

    @cached_property
    def _are_as_viewed(self) -> bool:
        """True if every array is grey or colour, as `uint8` or as floats from 0 to 1."""
        arrays = (item for item in self.items if isinstance(item, np.ndarray | torch.Tensor))
        return all(_is_plain(_as_array(item), has_unit_floats=True) for item in arrays)

    def read(
        self,
        row: int,
        store_size: int | None,
        max_megapixels: float,
        levels: PixelFormat = AS_VIEWED,
    ) -> np.ndarray:
        item = self.items[row]
        try:
            if levels.full_depth:
                if isinstance(item, str | bytes | Image.Image) or _as_array(item).dtype == np.uint8:
                    return super().read(row, store_size, max_megapixels, levels)
                values = _in_units(_as_array(item), levels.pixel_range)
                return as_levels(values, store_size, levels)
            if isinstance(item, str):
                return decode(item, store_size, max_megapixels, levels)
            if isinstance(item, bytes):
                return decode_file(io.BytesIO(item), store_size, max_megapixels, levels)
            image = item if isinstance(item, Image.Image) else _as_pillow(item, levels.pixel_range)
            return from_pillow(image, store_size, max_megapixels, levels)
        # Skipping an input would misalign the results with the inputs.
        except Unreadable as error:
            raise UserError(f"{self.name(row)} cannot be read: {error}.") from error


def _kept(item: Any) -> Any:
    """Convert a path to a string and an open file to its bytes. Other inputs are unchanged."""
    if isinstance(item, str | os.PathLike):
        return str(data_path("input", os.fsdecode(item)))
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    # Keep the file, which is needed to decode a JPEG at a reduced size and to read 16-bit colour.
    is_undecoded = isinstance(item, Image.Image) and getattr(item, "tile", None) and not item.tell()
    needs_file = is_undecoded and (item.format in ("JPEG", "MPO") or has_deep_colour(item))
    if needs_file and item.fp and not item.decoderconfig:
        item.fp.seek(0)
        return item.fp.read()
    return item.read() if hasattr(item, "read") else item


def _as_array(item: Any) -> np.ndarray:
    """Convert an array or a tensor to an HWC array, or to HW if it has one band."""
    is_tensor = isinstance(item, torch.Tensor)
    if is_tensor:
        item = (item.float() if item.is_floating_point() else item).numpy(force=True)
    if not isinstance(item, np.ndarray):
        raise Unreadable(
            f"it is a {type(item).__name__}; give a path, bytes, a PIL image, an array or a tensor"
        )
    if item.ndim not in (2, 3) or not item.size:
        raise Unreadable(f"its shape, {item.shape}, is not that of one image")
    # If the first and the last axis could both be the channels, a tensor is taken as CHW and an
    # array as HWC. If neither has a usual number of channels, the shorter axis is the channels.
    first, last = item.shape[0], item.shape[-1]
    is_first = first in _CHANNELS and (is_tensor or last not in _CHANNELS)
    if item.ndim == 3 and (is_first or (last not in _CHANNELS and first < last + is_tensor)):
        item = item.transpose(1, 2, 0)
    return item[..., 0] if item.shape[2:] == (1,) else item


def _is_unit(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and 0 <= values.min() <= values.max() <= 1


def _is_plain(values: np.ndarray, has_unit_floats: bool) -> bool:
    has_levels = values.dtype == np.uint8 or (has_unit_floats and _is_unit(values))
    return has_levels and values.shape[2:] in ((), (3,), (4,))


def _in_units(values: np.ndarray, ends: Range | None) -> np.ndarray:
    """Return the values, or raise `Unreadable` if they are clearly not on the scale of `ends`."""
    is_rescaled = ends and _is_unit(values) and values.any() and ends[1] - ends[0] > 16
    if ends and (is_rescaled or not np.isfinite(values).all()):
        raise Unreadable(
            f"it is {values.dtype} from {values.min()} to {values.max()}, and the model was "
            f"trained on values from {ends[0]:g} to {ends[1]:g}; give it in those units"
        )
    return values


def _as_pillow(given: Any, ends: Range | None) -> Image.Image:
    if (item := _as_array(given)).shape[2:] not in ((), (3,), (4,)):
        shape = tuple(given.shape)
        raise Unreadable(f"its shape, {shape}, is not that of one grey, RGB or RGBA image")
    if ends and item.dtype != np.uint8 and item.dtype.kind in "iuf":
        deep, item = item, to_bytes(_in_units(item, ends), ends)
        if deep.dtype == np.uint16 and deep.shape[2:] == (4,):
            item[..., 3] = deep[..., 3] >> 8
    elif _is_unit(item):
        item = np.rint(item * 255).astype(np.uint8)
    if item.dtype != np.uint8 and (item.dtype != np.uint16 or item.ndim > 2):
        raise Unreadable(
            f"it is {item.dtype} from {item.min()} to {item.max()}; give uint8, or floats from 0 "
            "to 1 that have not been normalised"
        )
    return Image.fromarray(item)
