"""Make a batch from images where they lie in memory, by one call that releases the GIL.

The compiled code trusts the addresses and shapes that it is given, so they are all made here.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stoker.errors import UserError
from stoker.images.compiled.machine_code import kernel
from stoker.loading import buffers
from stoker.loading.cache import Entry

_thread = threading.local()


@dataclass(frozen=True)
class Located:
    """Where some HWC images of bytes lie."""

    table: np.ndarray  # An address, a height and a width for each.
    owner: object  # Keeps that memory alive.

    @property
    def shapes(self) -> np.ndarray:
        return self.table[:, 1:]

    @classmethod
    def of(cls, images: np.ndarray | Sequence[np.ndarray]) -> "Located":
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
    def in_cache(cls, entry: Entry, rows: np.ndarray) -> "Located":
        """Rows of a cache entry that holds such images."""
        table = entry.shapes.take(rows, axis=0).astype(np.int64)
        table[:, 1:], table[:, 0] = table[:, :2], entry.addresses(rows)
        return cls(table, (entry.values, entry.hot))


@dataclass(frozen=True)
class Floats:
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


def make_batch(images: Located, size: tuple[int, int], *steps: Any, **named: Any) -> np.ndarray:
    """The batch that `begin_batch` describes, made at once."""
    out, fill = begin_batch(images, size, *steps, **named)
    fill()
    return out


def begin_batch(
    images: Located,
    size: tuple[int, int],
    windows: np.ndarray | None = None,
    jitter: np.ndarray | None = None,
    floats: Floats | None = None,
) -> tuple[np.ndarray, Callable[[], None]]:
    """An empty batch of shape NCHW, and a function that fills it, on any thread.

    It is bytes that lie as NHWC, unless `floats` are asked for. `windows` come from `windows_of`,
    and are the whole images if not given. `jitter` holds factors of brightness, contrast and
    saturation for each image.
    """
    count, (height, width) = len(images.table), size
    if windows is None:
        windows = np.zeros((count, 7), np.int64)
        windows[:, 2:4] = images.shapes
    windows = np.ascontiguousarray(windows, np.int64).reshape(count, 7)
    if jitter is not None:
        jitter = np.ascontiguousarray(jitter, np.float64).reshape(count, 3)
    if min(height, width) < 1:
        raise UserError(f"A crop's size must be at least 1, not {min(height, width)}.")
    is_planar = floats is not None and not floats.channels_last
    shape = (count, 3, height, width) if is_planar else (count, height, width, 3)
    out = buffers.empty(shape, np.float32 if floats else np.uint8)
    arrays = images.table, windows, jitter, floats.scale_and_shift if floats else None, out
    form, is_bgr = 2 if is_planar else 1 if floats else 0, bool(floats and floats.bgr)
    addresses = [0 if array is None else array.ctypes.data for array in arrays]
    call = partial(kernel(), count, height, width, form, is_bgr, *addresses)

    def fill(kept_alive: object = (images, arrays)) -> None:
        while (answer := call(*getattr(_thread, "room", (0, 0)))) > 0:
            _thread.scratch = np.empty(answer + 64, np.uint8)
            _thread.room = _thread.scratch.ctypes.data, _thread.scratch.size
        if answer:
            box, shape = windows[-1 - answer, :4].tolist(), images.shapes[-1 - answer].tolist()
            raise UserError(
                f"The crop's box {box} is empty or starts outside its image of {shape[0]} x "
                f"{shape[1]}. `boxes` must give (top, left, height, width) inside each image."
            )

    return out if is_planar else out.transpose(0, 3, 1, 2), fill


def check_image(image: np.ndarray) -> np.ndarray:
    """The image, if it is one that the compiled code can read."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise UserError(
            f"An image is {image.dtype} {image.shape}. It must be uint8, of height x width x 3."
        )
    return image
