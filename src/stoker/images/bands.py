"""Images that 8-bit RGB cannot hold: any number of bands, as levels of 16 bits."""

from functools import partial
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from stoker.images.compiled.one_pass import Located, box_error
from stoker.images.decode import (
    Unreadable,
    as_rgb,
    deep_values,
    explained,
    look_at,
    orientation_of,
    reduced,
    refuse_if_large,
    upright,
    viewed_range,
)
from stoker.images.depth import GREY, Levels
from stoker.loading.stages import stage

WHITE = 65535
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_COLOURS = {1: 1, 2: 3}  # By a TIFF's photometric interpretation: grey, and RGB.
_ALPHAS = {1, 2}  # Of a TIFF's kinds of extra sample.


class NoCodec(Unreadable):
    """A TIFF's header can be read, and its bands cannot. The second argument is their number."""

    def __str__(self) -> str:
        return str(self.args[0])


def many_bands(file: BinaryIO, max_megapixels: float, channels: int | None) -> np.ndarray | None:
    """The HWC values of a TIFF of which Pillow would not read every band, and otherwise None.

    If so many `channels` are asked for, they may also be the file's pages.
    """
    start = file.read(4)
    file.seek(0)
    if start not in _TIFF_STARTS:
        return None
    import tifffile

    try:
        with tifffile.TiffFile(file) as tiff:
            page: Any = tiff.pages.first
            if not _suits_pillow(page):
                refuse_if_large(page.imagewidth, page.imagelength, max_megapixels)
                return _finite(np.moveaxis(_decoded(page, page), page.axes.index("S"), 2))
            shape = tiff.series[0].shape if page.samplesperpixel == 1 else ()
            if channels in (None, 1, 3) or len(shape) != 3 or channels not in shape[::2]:
                return None
            refuse_if_large(*(shape[:2] if shape[2] == channels else shape[1:]), max_megapixels)
            values = _decoded(tiff.series[0], page)
            return _finite(values if shape[2] == channels else np.moveaxis(values, 0, 2))
    except (tifffile.TiffFileError, IndexError):  # Pillow names what is wrong.
        return None
    finally:
        file.seek(0)


def decode_bands(
    file: BinaryIO, store_size: int | None, max_megapixels: float, levels: Levels
) -> np.ndarray:
    """As `decode_file`, for `levels` that keep the full depth."""
    with explained(), stage("decode"):
        if (values := many_bands(file, max_megapixels, levels.channels)) is not None:
            return as_levels(values, store_size, levels)
        return look_at(file, max_megapixels, partial(_of_pillow, size=store_size, levels=levels))


def as_levels(
    values: np.ndarray, store_size: int | None, levels: Levels, has_alpha: bool = False
) -> np.ndarray:
    """HWC uint16, from black to white. Grey stays one band, where three are asked for."""
    values, channels = np.atleast_3d(_finite(values)), levels.channels
    low, high = (0, 255) if values.dtype == np.uint8 else levels.pixel_range or viewed_range(values)
    exact = values.astype(np.result_type(values.dtype, np.float32))
    shares = ((exact - low) / (high - low)).clip(0, 1).astype(np.float32)
    if has_alpha:
        opacity = values[..., 3:] / np.float32(WHITE)
        shares = shares[..., :3] * opacity + (1 - opacity)
    if (bands := shares.shape[2]) < channels and (bands, channels) != (1, 3):
        raise Unreadable(f"it has {bands} bands, and data.channels is {channels}")
    shares = shares @ np.array([GREY], np.float32).T if (bands, channels) == (3, 1) else shares
    return np.rint(WHITE * reduced(shares[..., :channels], store_size).clip(0, 1)).astype(np.uint16)


def crop_bands(
    images: list[np.ndarray], windows: np.ndarray, size: int, channels: int
) -> torch.Tensor:
    """What `make_batch` does for bytes. The batch is NCHW floats from 0 to 255."""
    batch = torch.empty(len(images), channels, size, size, dtype=torch.float32)
    for place, (image, window) in enumerate(zip(images, windows.tolist(), strict=True)):
        top, left, height, width, is_mirrored, down, right = window
        box = image[top : top + height, left : left + width]
        if min(top, left) < 0 or min(height, width) < 1 or not box.size:
            table = np.array([(0, *each.shape[:2]) for each in images])
            raise box_error(Located(table, None), windows, place)
        view = torch.from_numpy(box / np.float32(257)).permute(2, 0, 1)[None]
        view = functional.interpolate(view, (size, size), mode="bilinear", antialias=True)[0]
        if margin := max(abs(down), abs(right)):
            view = functional.pad(view, [margin] * 4)[:, margin + down :, margin + right :]
        batch[place] = view[:, :size, :size].flip(2) if is_mirrored else view[:, :size, :size]
    return batch


def _of_pillow(image: Image.Image, size: int | None, levels: Levels) -> np.ndarray:
    values = deep_values(image)
    image.load()  # Pillow turns a TIFF itself.
    has_alpha = levels.has_alpha and values is not None and values.shape[2:] == (4,)
    if values is None:
        keeps_bands = levels.channels not in (1, 3) and image.mode in ("LA", "RGBA")
        values = np.asarray(image if keeps_bands else as_rgb(image, levels.has_alpha))
    bands = as_levels(values, size, levels, has_alpha).transpose(2, 0, 1)
    return np.dstack([upright(band, orientation_of(image)) for band in bands])


def _suits_pillow(page: Any) -> bool:
    if page.samplesperpixel == 1 or page.photometric not in _COLOURS:
        return True
    colours, extras = _COLOURS[page.photometric], page.extrasamples
    has_depth = page.dtype == np.uint8 or (
        page.dtype == np.uint16 and colours == 3 and page.axes[-1] == "S"
    )
    has_bands = page.samplesperpixel == colours + len(extras) <= colours + 1
    return has_depth and has_bands and _ALPHAS.issuperset(extras)


def _decoded(part: Any, page: Any) -> np.ndarray:
    try:
        return part.asarray(maxworkers=1)
    except (ValueError, ImportError) as error:
        if "imagecodecs" not in str(error):
            raise
        fix = 'its compression needs an extra: pip install -e ".[tiff]"'
        raise NoCodec(fix, page.samplesperpixel) from error


def _finite(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise Unreadable("some of its values are NaN, infinite or no numbers; fill them in")
    return values
