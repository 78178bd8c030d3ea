"""Crop a batch of masks by nearest neighbour, compiled by numba. See `images/geometry.py`."""

import numpy as np
from numba import carray

from stoker.images.compiled.one_pass import IGNORE
from stoker.images.compiled.simd import compiled, pointer


def crop_masks(
    count: int, size: int, masks_at: int, views_at: int, columns_at: int, out: int
) -> int:
    """Each view is a box in shares of its mask, a flip, and a shift. `columns_at` is scratch."""
    masks = carray(pointer(masks_at), (count, 3), np.int64)  # Address, height and width.
    views = carray(pointer(views_at), (count, 7), np.float64)
    columns = carray(pointer(columns_at), size, np.uint32)
    for n in range(count):
        height, width = masks[n, 1], masks[n, 2]
        filled = stop = 0  # So many columns are not padding, and they end there.
        for x in range(size):
            place = (size - 1 - x if views[n, 4] else x) + int(views[n, 6])
            column = _nearest(place, size, views[n, 1], views[n, 3], width)
            if column >= 0:
                columns[x], filled, stop = column, filled + 1, x + 1
        for y in range(size):
            target = carray(pointer(out + 8 * size * (n * size + y)), size, np.int64)
            row = _nearest(y + int(views[n, 5]), size, views[n, 0], views[n, 2], height)
            if row < 0 or filled < size:
                for x in range(size):
                    target[x] = IGNORE
            if row >= 0:
                source = carray(pointer(masks[n, 0] + row * width), width, np.uint8)
                for at in range(np.uint64(stop - filled), np.uint64(stop)):  # No index wraps.
                    target[at] = source[columns[at]]
    return 0


@compiled
def _nearest(place: int, size: int, start: float, span: float, length: int) -> int:
    """The old pixel under the centre of a new one, or -1 if there is none."""
    at = (start + span * (place + 0.5) / size) * length + 1e-7  # A centre may lie on an edge.
    return int(at) if 0 <= place < size and 0 <= at < length else -1
