"""Images that are given in Python: as paths, encoded bytes, PIL images, arrays or tensors."""

import io
import os
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.errors import UserError
from stoker.images.decode import Unreadable, decode, decode_file, from_pillow
from stoker.paths import data_path

_CHANNELS = (1, 3, 4)


class InMemory:
    """A source of one image or of several, each of which is read as its file would be."""

    def __init__(self, items: Any) -> None:
        is_one = isinstance(items, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
        is_one |= hasattr(items, "read") or getattr(items, "ndim", 4) < 4
        self.items = [_kept(item) for item in ([items] if is_one else items)]

    def __len__(self) -> int:
        return len(self.items)

    def name(self, row: int) -> str:
        return self.items[row] if isinstance(self.items[row], str) else f"Input {row}"

    def read(self, row: int, store_size: int | None, max_megapixels: float) -> np.ndarray:
        item = self.items[row]
        try:
            if isinstance(item, str):
                return decode(item, store_size, max_megapixels)
            if isinstance(item, bytes):
                return decode_file(io.BytesIO(item), store_size, max_megapixels)
            image = item if isinstance(item, Image.Image) else _as_pillow(item)
            return from_pillow(image, store_size, max_megapixels)
        except Unreadable as error:  # To skip it would leave the results out of line.
            raise UserError(f"{self.name(row)} cannot be read: {error}.") from error

    def fingerprint(self) -> str:
        raise NotImplementedError("These images are never cached.")


def _kept(item: Any) -> Any:
    """A path as text, and a file as its bytes."""
    if isinstance(item, str | os.PathLike):
        return str(data_path("input", os.fsdecode(item)))
    if isinstance(item, bytearray | memoryview):
        return bytes(item)
    # A large JPEG is decoded at a fraction of its size, which only its file allows.
    is_undecoded = isinstance(item, Image.Image) and getattr(item, "tile", None) and not item.tell()
    if is_undecoded and item.format in ("JPEG", "MPO") and item.fp and not item.decoderconfig:
        item.fp.seek(0)
        return item.fp.read()
    return item.read() if hasattr(item, "read") else item


def _as_pillow(item: Any) -> Image.Image:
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
    if item.dtype.kind == "f" and 0 <= item.min() <= item.max() <= 1:
        item = np.rint(item * 255).astype(np.uint8)
    if item.dtype != np.uint8 and (item.dtype != np.uint16 or item.ndim > 2):
        raise Unreadable(
            f"it is {item.dtype} from {item.min()} to {item.max()}; give uint8, or floats from 0 "
            "to 1 that have not been normalised"
        )
    return Image.fromarray(item[..., 0] if item.shape[2:] == (1,) else item)
