"""Make a batch from images where they lie in memory, by one call that releases the GIL.

The compiled code trusts the addresses and shapes that it is given, so they are all made here, or
for the JPEG cache in `images/tiles.py`.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stoker.cache.entries import Entry
from stoker.core import buffers
from stoker.core.errors import UserError
from stoker.images.compiled.machine_code import kernel

CENTRED, PADDED, RESIZED = range(3)  # The kinds of crop that `draws.py` knows.
IGNORE = 255  # In a mask: padding, and pixels that are not to be scored.
_thread = threading.local()


class ImagePointers(NamedTuple):
    """Where some HWC images of bytes lie."""

    table: np.ndarray  # An address, a height and a width for each.
    owner: object  # Keeps that memory alive.

    @property
    def shapes(self) -> np.ndarray:
        return self.table[:, 1:]

    @classmethod
    def of(cls, images: np.ndarray | Sequence[np.ndarray]) -> "ImagePointers":
        """A list of HWC images, or one NHWC array."""
        if isinstance(images, np.ndarray):
            size = check_image(images[0]).size
            images = np.ascontiguousarray(images)
            table = np.empty((len(images), 3), np.int64)
            table[:, 0] = images.ctypes.data + np.arange(len(images)) * size
            table[:, 1:] = images.shape[1:3]
            return cls(table, images)
        images = [np.ascontiguousarray(check_image(image)) for image in images]
        return cls(np.array([(x.ctypes.data, *x.shape[:2]) for x in images], np.int64), images)

    @classmethod
    def of_arrays(cls, arrays: list[np.ndarray]) -> "ImagePointers":
        """Locate contiguous arrays of one or two axes, as `in_cache` would."""
        table = [(array.ctypes.data, *array.shape, 1)[:3] for array in arrays]
        return cls(np.array(table, np.int64), arrays)

    @classmethod
    def in_cache(cls, entry: Entry, rows: np.ndarray) -> "ImagePointers | None":
        """Rows of a cache entry of bytes, or None unless it has them all."""
        rows, table = np.ascontiguousarray(rows, np.int64), np.empty((len(rows), 3), np.int64)
        shapes, values, hot = entry.shapes, entry.values, entry.hot
        is_missing = kernel().locate_rows(
            *(len(rows), rows.ctypes.data, len(shapes), shapes.ctypes.data, shapes.shape[1]),
            *(entry.offsets.ctypes.data, values.ctypes.data),
            *((0, -1) if hot is None else (hot.ctypes.data, len(hot))),
            table.ctypes.data,
        )
        return None if is_missing else cls(table, (values, hot))


@dataclass(frozen=True)
class Normalization:
    """How to turn bytes into normalised floats."""

    mean: Sequence[float]
    std: Sequence[float]
    channels_last: bool
    bgr: bool

    @cached_property
    def scale_and_shift(self) -> np.ndarray:
        std = np.array(self.std).reshape(3)
        return np.array([1 / (255 * std), -np.array(self.mean) / std], np.float32)


def windows_of(boxes: ArrayLike, flips: np.ndarray, shifts: ArrayLike = 0) -> np.ndarray:
    """Each box is (top, left, height, width). Once it is resized, the view of it moves by its
    shift (down, right), with black beyond its edges, and is then mirrored if `flips` says so."""
    windows = np.empty((len(flips), 7), np.int64)
    windows[:, :4], windows[:, 4], windows[:, 5:] = boxes, flips, shifts
    return windows


def whole_windows(images: ImagePointers) -> np.ndarray:
    """A window on all of each image."""
    windows = np.zeros((len(images.table), 7), np.int64)
    windows[:, 2:4] = images.shapes
    return windows


def crop_rule(kind: int, flip: float, *numbers: float) -> np.ndarray:
    """A built-in crop, as `draws.py` reads it."""
    return np.array([kind, flip, *numbers, *[0] * (4 - len(numbers))], np.float64)


def drawn_windows(rule: np.ndarray, shapes: np.ndarray, seed: int) -> np.ndarray:
    """The window that a `crop_rule` gives each (height, width)."""
    windows = np.empty((len(shapes), 7), np.int64)
    shapes = np.ascontiguousarray(shapes, np.int64).reshape(len(windows), 2)
    addresses = shapes.ctypes.data, rule.ctypes.data
    kernel().draw_windows(len(windows), *addresses, seed, windows.ctypes.data)
    return windows


def jitter_factors(strength: float, count: int, seed: int) -> np.ndarray:
    """Each sample's factors of brightness, contrast and saturation."""
    factors = np.empty((count, 3))
    kernel().draw_jitter(count, seed, factors.ctypes.data)
    return 1 + strength * factors


def make_batch(
    images: ImagePointers,
    size: tuple[int, int],
    windows: np.ndarray | None = None,
    jitter: np.ndarray | None = None,
    floats: Normalization | None = None,
    empty: Callable[[tuple[int, ...], Any], np.ndarray] = buffers.empty,
) -> np.ndarray:
    """A batch of shape NCHW, in memory from `empty`.

    It is bytes that lie as NHWC, unless `floats` are asked for. `windows` come from `windows_of`,
    and are the whole images if not given. `jitter` comes from `jitter_factors`.
    """
    count, (height, width) = len(images.table), size
    windows = whole_windows(images) if windows is None else windows
    windows = np.ascontiguousarray(windows, np.int64).reshape(count, 7)
    if jitter is not None:
        jitter = np.ascontiguousarray(jitter, np.float64).reshape(count, 3)
    if height < 1 or width < 1:
        raise UserError(f"A crop's size must be at least 1, not {min(height, width)}.")
    is_planar = floats is not None and not floats.channels_last
    shape = (count, 3, height, width) if is_planar else (count, height, width, 3)
    out = empty(shape, np.float32 if floats else np.uint8)
    arrays = images.table, windows, jitter, floats.scale_and_shift if floats else None, out
    form, is_bgr = 2 if is_planar else 1 if floats else 0, bool(floats and floats.bgr)
    given = count, height, width, form, is_bgr, *[0 if a is None else a.ctypes.data for a in arrays]
    answer = 0
    while True:
        room = scratch("kernel", answer)
        if (answer := kernel().make_batch(*given, room.ctypes.data, len(room))) < 0:
            raise box_error(images, windows, -1 - answer)
        if not answer:
            return out if is_planar else out.transpose(0, 3, 1, 2)


def scratch(use: str, nbytes: int) -> np.ndarray:
    """At least so many bytes, which this thread is given again whenever it names the same use."""
    kept = getattr(_thread, use, None)
    if kept is None or len(kept) < nbytes:
        kept = np.empty(nbytes + nbytes // 4, np.uint8)
        setattr(_thread, use, kept)
    return kept


def box_error(images: ImagePointers, windows: np.ndarray, place: int) -> UserError:
    """For a window that the compiled code has refused."""
    box, (height, width) = windows[place, :4].tolist(), images.shapes[place].tolist()
    return UserError(
        f"The crop's box {box} is empty or starts outside its image of {height} x {width}. "
        "`boxes` must give (top, left, height, width) inside each image."
    )


def check_image(image: np.ndarray) -> np.ndarray:
    """The image, if it is one that the compiled code can read."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise UserError(
            f"An image is {image.dtype} {image.shape}. It must be uint8, of height x width x 3."
        )
    return image
