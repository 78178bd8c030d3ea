"""Decode images that do not fit in 8-bit RGB, to `uint16` with any number of bands."""

from functools import partial
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from stoker.core.errors import Unreadable
from stoker.core.parallel import stage
from stoker.images.decode import (
    as_rgb,
    deep_values,
    explained,
    look_at,
    orientation_of,
    reduced,
    upright,
    viewed_range,
)
from stoker.images.depth import GREY, PixelFormat
from stoker.images.tiff import finite, read_tiff

WHITE = 65535


def decode_bands(
    file: BinaryIO, store_size: int | None, max_megapixels: float, levels: PixelFormat
) -> np.ndarray:
    """Decode an image file as `decode_file` does, but keep its bands and 16 bits of depth."""
    with explained(), stage("decode"):
        if tiff := read_tiff(file, max_megapixels, levels.channels, levels.obeys_tiff_tags):
            return upright(as_levels(tiff.values, store_size, levels), tiff.orientation)
        return look_at(file, max_megapixels, partial(_of_pillow, size=store_size, levels=levels))


def as_levels(
    values: np.ndarray, store_size: int | None, levels: PixelFormat, has_alpha: bool = False
) -> np.ndarray:
    """Scale an image to HWC `uint16`. A grey image keeps one band, even for three channels."""
    values, channels = np.atleast_3d(finite(values)), levels.channels
    low: Any
    high: Any
    low, high = (0, 255) if values.dtype == np.uint8 else levels.pixel_range or viewed_range(values)
    exact = values.astype(np.result_type(values.dtype, np.float32))
    if levels.band_ranges and values.shape[2] > 1 and values.dtype != np.uint8:
        ranges = [*levels.band_ranges, *[(low, high)] * values.shape[2]][: values.shape[2]]
        low, high = np.array(ranges, exact.dtype).T
    # A missing pixel is black.
    shares = np.ma.filled(((exact - low) / (high - low)).clip(0, 1), 0).astype(np.float32)
    if has_alpha:
        opacity = values[..., 3:] / np.float32(WHITE)
        shares = shares[..., :3] * opacity + (1 - opacity)
    if (bands := shares.shape[2]) < channels and (bands, channels) != (1, 3):
        raise Unreadable(f"it has {bands} bands, and data.channels is {channels}")
    shares = shares @ np.array([GREY], np.float32).T if (bands, channels) == (3, 1) else shares
    return np.rint(WHITE * reduced(shares[..., :channels], store_size).clip(0, 1)).astype(np.uint16)


def _of_pillow(image: Image.Image, size: int | None, levels: PixelFormat) -> np.ndarray:
    values = deep_values(image)
    image.load()  # Pillow rotates a TIFF upright itself.
    has_alpha = levels.has_alpha and values is not None and values.shape[2:] == (4,)
    if values is None:
        keeps_bands = levels.channels not in (1, 3) and image.mode in ("LA", "RGBA")
        values = np.asarray(image if keeps_bands else as_rgb(image, levels.has_alpha))
    return upright(as_levels(values, size, levels, has_alpha), orientation_of(image))
