"""Call the compiled code to sample instructions, and to run them on images, masks and boxes.

The compiled code does not validate the addresses and shapes that it receives. Most are computed
here. The others come from `images/tiles.py` for the JPEG cache, and from
`loading/compiled_datasets.py` and `loading/known_datasets.py` for a user's Dataset.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from stoker.cache.entries import Entry
from stoker.core import buffers
from stoker.core.errors import UserError
from stoker.images.compiled.instructions import (
    BYTES,
    INSTRUCTION,
    ONE_PLANE,
    PACKED,
    PLANAR,
    PLANES,
    Op,
)
from stoker.images.compiled.machine_code import kernel

# A function that allocates a result from its shape and dtype.
Empty = Callable[[tuple[int, ...], DTypeLike], np.ndarray]
# The kernel counts an image's bytes in 32 bits.
MOST_PIXELS = 600_000_000
# A batch of more bytes than this would not fit in the CPU's cache, so its writes bypass the cache.
STREAMS_ABOVE = 8 << 20
_thread = threading.local()


class ImagePointers(NamedTuple):
    """The addresses and sizes of some HWC `uint8` images in memory."""

    # An address, a height and a width for each image.
    table: np.ndarray
    # A reference that keeps the images' memory alive.
    owner: object
    # 1 for grey, 3 for RGB, or `PLANES` for an image that is CHW.
    channels: int = 3

    @property
    def shapes(self) -> np.ndarray:
        return self.table[:, 1:]

    @classmethod
    def of(cls, images: np.ndarray | Sequence[np.ndarray]) -> "ImagePointers":
        """Return pointers to a list of HWC images, or to the images of one NHWC array."""
        if isinstance(images, np.ndarray):
            check_image(images[0])
            return cls.in_array(np.ascontiguousarray(images), np.arange(len(images)))
        return cls.of_arrays([np.ascontiguousarray(check_image(image)) for image in images])

    @classmethod
    def in_array(
        cls, images: np.ndarray, rows: np.ndarray, is_planar: bool = False
    ) -> "ImagePointers":
        """Return pointers to some images of an array that is NHWC, or NHW for grey.

        Each image must be contiguous. With `is_planar`, it must be a view of contiguous CHW data.
        """
        table = np.empty((len(rows), 3), np.int64)
        table[:, 0], table[:, 1:] = images.ctypes.data + rows * images.strides[0], images.shape[1:3]
        return cls(table, images, PLANES if is_planar else (*images.shape, 1)[3])

    @classmethod
    def of_arrays(cls, arrays: list[np.ndarray]) -> "ImagePointers":
        """Return pointers to contiguous arrays of one, two or three axes, as `in_cache` does."""
        table = [(array.ctypes.data, *array.shape, 1)[:3] for array in arrays]
        return cls(np.array(table, np.int64), arrays, (*arrays[0].shape, 1, 1)[2])

    @classmethod
    def of_shapes(cls, shapes: np.ndarray | Sequence[Sequence[int]]) -> "ImagePointers":
        """Return placeholders for images of these sizes, only for sampling instructions."""
        table = np.zeros((len(shapes), 3), np.int64)
        table[:, 1:] = shapes
        return cls(table, None)

    @classmethod
    def in_cache(cls, entry: Entry, rows: np.ndarray) -> "ImagePointers | None":
        """Return pointers to rows of a `uint8` cache entry, or None if any row is missing."""
        rows, table = np.ascontiguousarray(rows, np.int64), np.empty((len(rows), 3), np.int64)
        shapes, values, hot = entry.shapes, entry.values, entry.hot
        is_missing = kernel().locate_rows(
            *(len(rows), rows.ctypes.data, len(shapes), shapes.ctypes.data, shapes.shape[1]),
            *(entry.offsets.ctypes.data, values.ctypes.data),
            *((0, -1) if hot is None else (hot.ctypes.data, len(hot))),
            table.ctypes.data,
        )
        return None if is_missing else cls(table, (values, hot))


class Output(NamedTuple):
    """The format in which the kernel writes an image. The default is HWC uint8."""

    form: int = BYTES
    # For float output, the first row has each channel's scale and the second its shift.
    scale_and_shift: np.ndarray = np.zeros((2, 3), np.float32)
    is_bgr: bool = False

    @classmethod
    def floats(cls, mean: Any, std: Any, form: int, is_bgr: bool = False) -> "Output":
        """Return a float format that is normalised by a mean and a std, both from 0 to 255."""
        mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
        return cls(form, np.array([1 / std, -mean / std], np.float32), is_bgr)

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        planes = {PLANAR: 3, ONE_PLANE: 1}.get(self.form)
        return (planes, height, width) if planes else (height, width, 3)

    @property
    def dtype(self) -> type:
        return np.uint8 if self.form == BYTES else np.float32

    def as_nchw(self, batch: np.ndarray) -> np.ndarray:
        return batch.transpose(0, 3, 1, 2) if self.form in (BYTES, PACKED) else batch


class Program(NamedTuple):
    """A tree of rules, flattened for the compiled code by `images.rules.program_of`."""

    rules: np.ndarray
    # The largest number of instructions that a sample can get, including `Op.END`.
    slots: int
    # The largest number of rules on the stack while the tree is traversed.
    depth: int

    def draw(self, images: ImagePointers, seed: int, boxes: np.ndarray | None = None) -> "Drawn":
        """Sample each image's instructions. `boxes` are the crops for `Draw.GIVEN_BOX`."""
        count, stack = len(images.table), scratch("stack", 16 * self.depth)
        steps = np.empty((count, self.slots), INSTRUCTION)
        if boxes is not None:
            boxes = np.ascontiguousarray(boxes, np.int64).reshape(count, 4)
        if answer := kernel().draw_instructions(
            *(count, images.table.ctypes.data, self.rules.ctypes.data, seed),
            *(0 if boxes is None else boxes.ctypes.data, stack.ctypes.data),
            *(self.slots, steps.ctypes.data),
        ):
            raise _crop_error(images, boxes, -1 - answer)
        return Drawn(steps, images)

    def apply(self, image: np.ndarray, seed: int = 0) -> np.ndarray:
        """Run the program on one HWC image of uint8 RGB."""
        return self.draw(ImagePointers.of([image]), seed).each(Output())[0]


class CropError(UserError, ValueError):
    """Raised if a crop does not fit its image. It is a `ValueError`, as in the libraries."""


class DifferentSizes(Exception):
    """Raised if the results cannot form a batch. The argument is their sizes."""


def _crop_error(images: ImagePointers, boxes: np.ndarray | None, index: int) -> CropError:
    image = "its image of {} x {}".format(*images.shapes[index].tolist())
    if boxes is None:
        return CropError(f"A crop is larger than {image}. Resize the image first, or pad it.")
    return CropError(
        f"The crop's box {boxes[index].tolist()} is empty or starts outside {image}. "
        "`boxes` must give (top, left, height, width) inside each image."
    )


class Drawn(NamedTuple):
    """The sampled instructions of each image, and pointers to those images."""

    steps: np.ndarray
    images: ImagePointers

    @property
    def sizes(self) -> np.ndarray:
        """The height and width of each result."""
        start = INSTRUCTION.fields["height"][1] // 4  # type: ignore[index]
        return self.steps.view(np.int32).reshape(*self.steps.shape, -1)[:, -1, start : start + 2]

    def common_size(self) -> tuple[int, int] | None:
        """Return the size of the results, or None if they differ."""
        sizes = self.sizes
        first = sizes[0].tolist()
        return (
            tuple(first)
            if len(sizes) == 1 or sizes.tobytes() == sizes[0].tobytes() * len(sizes)
            else None
        )

    def batch(self, output: Output, empty: Empty = buffers.local_empty) -> np.ndarray:
        """Return the results as one array in the format `output`."""
        if (size := self.common_size()) is None:
            raise DifferentSizes(self.sizes)
        out = empty((len(self.steps), *output.shape(*size)), output.dtype)
        start, stride = out.ctypes.data, out.strides[0]
        self.write(
            output, np.arange(start, start + len(out) * stride, stride, dtype=np.int64), out.nbytes
        )
        return out

    def each(self, output: Output) -> list[np.ndarray]:
        """Return each result as a separate array."""
        outs: list[np.ndarray] = [
            np.empty(output.shape(*size), output.dtype) for size in self.sizes.tolist()
        ]
        self.write(output, np.array([out.ctypes.data for out in outs], np.int64))
        return outs

    def write(self, output: Output, targets: np.ndarray, batch_bytes: int = 0) -> None:
        """Write each result to its address in `targets`, with one call that releases the GIL."""
        (count, slots), images = self.steps.shape, self.images
        _with_scratch(
            kernel().run_instructions,
            *(count, images.table.ctypes.data, images.channels, self.steps.ctypes.data, slots),
            *(output.form, output.is_bgr, output.scale_and_shift.ctypes.data, targets.ctypes.data),
            batch_bytes > STREAMS_ABOVE,
        )

    def masks(self, masks: ImagePointers, empty: Empty = buffers.local_empty) -> np.ndarray:
        """Transform `uint8` masks of any resolution like their images. Padding becomes `IGNORE`."""
        size = self.common_size()
        assert size and len(masks.table) == len(self.steps)
        return self._moved(masks, empty((len(self.steps), *size), np.int64), False, False)

    def mask_as_library(self, mask: np.ndarray) -> np.ndarray:
        """Transform a single sample's HW or HWC mask, of any dtype, as the library would."""
        out, (height, width) = np.empty(self.sizes[0], np.int64), mask.shape[:2]
        if mask.dtype == np.uint8 and mask.ndim == 2:
            pointers = ImagePointers.of_arrays([np.ascontiguousarray(mask)])
            return self._moved(pointers, out, False, True).astype(np.uint8)
        pixels = np.arange(height * width, dtype=np.int32).reshape(height, width)
        indices = self._moved(ImagePointers.of_arrays([pixels]), out, True, True)
        moved = mask.reshape(height * width, *mask.shape[2:]).take(indices, axis=0, mode="clip")
        is_padding = indices < 0
        moved[is_padding] = (-1 - indices[is_padding]).reshape(-1, *[1] * (mask.ndim - 2))
        return moved

    def boxes(self, boxes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Transform boxes (x1, y1, x2, y2) in pixels. `owners` has the index of each box's image.

        Returns:
            The boxes, clipped to the image after each step, and the same boxes without clipping.
        """
        both, is_going = np.stack([boxes, boxes]).astype(np.float64), np.ones(len(boxes), bool)
        for steps in self.steps[owners].T:
            is_going &= steps["op"] != Op.END
            if not len(moving := np.flatnonzero(is_going & (steps["op"] <= Op.WARP))):
                continue
            steps, corners = steps[moving], np.ones((2, len(moving), 3, 4))
            corners[:, :, :2] = both[:, moving][..., [[0, 2, 0, 2], [1, 1, 3, 3]]]
            corners = np.linalg.inv(steps["matrix"]) @ corners
            corners = corners[:, :, :2] / corners[:, :, 2:]
            moved = np.concatenate([corners.min(axis=3), corners.max(axis=3)], axis=2)
            moved[0] = moved[0].clip(0, np.array([steps["width"], steps["height"]] * 2).T)
            both[:, moving] = moved
        return both[0], both[1]

    def _moved(self, masks: ImagePointers, out: np.ndarray, *options: bool) -> np.ndarray:
        count, slots = self.steps.shape
        tables = masks.table.ctypes.data, self.images.table.ctypes.data, self.steps.ctypes.data
        _with_scratch(kernel().move_masks, count, *tables, slots, *options, out.ctypes.data)
        return out


def _with_scratch(function: Callable[..., int], *arguments: int) -> None:
    """Call a compiled function, and retry with more scratch memory while it asks for more."""
    room = scratch("kernel", 0)
    while needed := function(*arguments, room.ctypes.data, len(room)):
        room = scratch("kernel", needed)


def scratch(use: str, nbytes: int) -> np.ndarray:
    """Return a buffer of at least `nbytes`. Each thread reuses one buffer for each `use`."""
    kept = getattr(_thread, use, None)
    if kept is None or len(kept) < nbytes:
        if nbytes > 8 * MOST_PIXELS:
            raise UserError("A transform makes an image of many gigabytes. Check its sizes.")
        kept = np.empty(nbytes + nbytes // 4, np.uint8)
        setattr(_thread, use, kept)
    return kept


def check_image(image: np.ndarray) -> np.ndarray:
    """Return the image, after checking that the compiled code can read it."""
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
        raise UserError(
            f"An image is {image.dtype} {image.shape}. It must be uint8, of height x width x 3."
        )
    return image
