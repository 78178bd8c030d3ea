"""Images that are given in Python: as paths, encoded bytes, PIL images, arrays or tensors."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.errors import UserError
from stoker.images.decode import (
    AS_VIEWED,
    Unreadable,
    decode,
    decode_file,
    frame_of,
    from_pillow,
    has_deep_colour,
)
from stoker.images.depth import Levels, Range, to_bytes
from stoker.images.sources import Source
from stoker.paths import data_path

_CHANNELS = (1, 3, 4)


class InMemory(Source):
    """A source of one image or of several, each of which is read as its file would be."""

    def __init__(self, items: Any) -> None:
        is_one = isinstance(items, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
        is_one |= hasattr(items, "read") or getattr(items, "ndim", 4) < 4
        self.items = [_kept(item) for item in ([items] if is_one else items)]

    def __len__(self) -> int:
        return len(self.items)

    def name(self, row: int) -> str:
        return self.items[row] if isinstance(self.items[row], str) else f"Input {row}"

    def encoded(self, row: int) -> bytes:
        """Pixels become a TIFF, which keeps their depth and their bands."""
        item = self.items[row]
        if isinstance(item, str | bytes):
            return Path(item).read_bytes() if isinstance(item, str) else item
        image = item if isinstance(item, Image.Image) else _as_pillow(item, None)
        image.save(file := io.BytesIO(), "TIFF")
        return file.getvalue()

    def frame(self, row: int) -> tuple[int, int, int]:
        if isinstance(item := self.items[row], str | bytes):
            return super().frame(row)
        return frame_of(item if isinstance(item, Image.Image) else _as_pillow(item, (0, 1)))

    def read(
        self, row: int, store_size: int | None, max_megapixels: float, levels: Levels = AS_VIEWED
    ) -> np.ndarray:
        item = self.items[row]
        try:
            if isinstance(item, str):
                return decode(item, store_size, max_megapixels, levels)
            if isinstance(item, bytes):
                return decode_file(io.BytesIO(item), store_size, max_megapixels, levels)
            image = item if isinstance(item, Image.Image) else _as_pillow(item, levels.pixel_range)
            return from_pillow(image, store_size, max_megapixels, levels)
        except Unreadable as error:  # To skip it would leave the results out of line.
            raise UserError(f"{self.name(row)} cannot be read: {error}.") from error


def _kept(item: Any) -> Any:
    """A path as text, and a file as its bytes."""
    if isinstance(item, str | os.PathLike):
        return str(data_path("input", os.fsdecode(item)))
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    # Only its file gives a large JPEG at a fraction of its size, or colours of 16 bits.
    is_undecoded = isinstance(item, Image.Image) and getattr(item, "tile", None) and not item.tell()
    needs_file = is_undecoded and (item.format in ("JPEG", "MPO") or has_deep_colour(item))
    if needs_file and item.fp and not item.decoderconfig:
        item.fp.seek(0)
        return item.fp.read()
    return item.read() if hasattr(item, "read") else item


def _as_pillow(item: Any, ends: Range | None) -> Image.Image:
    is_tensor = isinstance(item, torch.Tensor)
    if is_tensor:
        item = (item.float() if item.is_floating_point() else item).numpy(force=True)
    if not isinstance(item, np.ndarray):
        raise Unreadable(
            f"it is a {type(item).__name__}; give a path, bytes, a PIL image, an array or a tensor"
        )
    # Where both ends could count the colours, a tensor has them first and an array last.
    if (
        item.ndim == 3
        and item.shape[0] in _CHANNELS
        and (is_tensor or item.shape[2] not in _CHANNELS)
    ):
        item = item.transpose(1, 2, 0)
    if (
        item.shape[2:] not in ((), *((count,) for count in _CHANNELS))
        or item.ndim < 2
        or not item.size
    ):
        raise Unreadable(f"its shape, {item.shape}, is not that of one grey, RGB or RGBA image")
    is_unit = item.dtype.kind == "f" and 0 <= item.min() <= item.max() <= 1
    if ends and item.dtype != np.uint8 and item.dtype.kind in "iuf":
        if not np.isfinite(item).all() or (is_unit and item.any() and ends[1] - ends[0] > 16):
            raise Unreadable(
                f"it is {item.dtype} from {item.min()} to {item.max()}, and the model was trained "
                f"on values from {ends[0]:g} to {ends[1]:g}; give it in those units"
            )
        deep, item = item, to_bytes(item, ends)
        if deep.dtype == np.uint16 and deep.shape[2:] == (4,):
            item[..., 3] = deep[..., 3] >> 8
    elif is_unit:
        item = np.rint(item * 255).astype(np.uint8)
    if item.dtype != np.uint8 and (item.dtype != np.uint16 or item.ndim > 2):
        raise Unreadable(
            f"it is {item.dtype} from {item.min()} to {item.max()}; give uint8, or floats from 0 "
            "to 1 that have not been normalised"
        )
    return Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
