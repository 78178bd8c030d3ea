"""Move masks and boxes as the crop of their image did."""

from typing import NamedTuple

import numpy as np

from stoker.core import shared_buffers
from stoker.images.compiled.machine_code import kernel
from stoker.images.compiled.one_pass import ImagePointers

LEAST_VISIBLE = 0.25  # A box is dropped if a crop leaves less than this share of its area.


class Geometry(NamedTuple):
    """`views` are as the `windows` of `one_pass.py`, but their boxes are in shares of the image."""

    views: np.ndarray
    size: int

    @classmethod
    def of_boxes(
        cls, boxes: np.ndarray, flips: np.ndarray, shapes: np.ndarray, size: int
    ) -> "Geometry":
        """What lies outside an image is padding."""
        views = np.zeros((len(boxes), 7))
        views[:, :4], views[:, 4] = boxes / np.hstack([shapes, shapes]), flips
        return cls(views, size)

    @classmethod
    def of_windows(cls, windows: np.ndarray, shapes: np.ndarray, size: int) -> "Geometry":
        """As in the compiled crop, a box ends where its image does."""
        views = windows.astype(np.float64)
        views[:, 2:4] = np.minimum(windows[:, 2:4], shapes - windows[:, :2]) / shapes
        views[:, :2] /= shapes
        return cls(views, size)

    def masks(self, masks: ImagePointers) -> np.ndarray:
        """From masks of bytes, of any sizes, to a batch of int64."""
        count, size = len(self.views), self.size
        assert len(masks.table) == count
        columns, out = (
            np.empty(size, np.uint32),
            shared_buffers.empty((count, size, size), np.int64),
        )
        kernel().crop_masks(
            count, size, *(array.ctypes.data for array in (masks.table, self.views, columns, out))
        )
        return out

    def boxes(self, boxes: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From x1, y1, x2, y2 in shares of the images `owners` to the crops' pixels.

        This also returns which of the boxes are to be kept.
        """
        views, size = self.views[owners], self.size
        corners, spans, shifts = (views[:, [x, x - 1, x, x - 1]] for x in (1, 3, 6))
        whole = (boxes - corners) / spans * size
        clipped = (whole.clip(0, size) - shifts).clip(0, size)
        moved = np.where(
            views[:, 4:5], clipped[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [size, 0] * 2, clipped
        )
        return moved, is_visible(clipped, whole)


def is_visible(clipped: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Whether enough is left of each box."""
    left, had = (boxes[:, 2:] - boxes[:, :2] for boxes in (clipped, whole))
    return (left > 0.01).all(axis=1) & (left.prod(axis=1) >= LEAST_VISIBLE * had.prod(axis=1))
