"""`Op.RESIZE` for RGB bytes. numba compiles this file.

A resize mixes whole rows, which vectorises. To mix columns, it first transposes them into rows.
The image is copied into scratch memory a strip at a time. That memory has room to spare, so the
vector instructions may overshoot, and they never touch the image itself.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from stoker.images.compiled.instructions import Filter
from stoker.images.compiled.simd import (
    LANES,
    TILE,
    blend_few,
    blend_many,
    blend_two,
    compiled,
    copy,
    padded,
    pointer,
    prefetch,
    transpose_tile,
)

# Bilinear interpolation reads 2 x 2 pixels, so it aliases once it shrinks by much more than this.
PLAIN_UP_TO = 1.25
# The precision of an axis's weights: two taps in 256ths, or a few taps in 128ths. A positive value
# is a number of bits.
TWO_TAPS, FEW_TAPS = -1, -2
MOST_FEW_TAPS = 9


@compiled
def resize_bytes(step: Any) -> int:
    """Return how much scratch memory `resize` needs."""
    strips = LANES * (2 * padded(3 * step.columns) + padded(3 * step.width))
    across = _table_bytes(step.columns, step.full_width, step.width)
    down = _table_bytes(step.rows, step.full_height, step.height)
    return strips + across + down + (step.rows + LANES + 1) * padded(3 * step.width)


@compiled
def resize(image: int, stride: int, step: Any, target: int, workspace: int) -> None:
    """Resize first the width and then the height, as Pillow and torchvision do."""
    height, width, pitch = np.int64(step.height), np.int64(step.width), padded(3 * step.width)
    across_at = workspace
    down_at = across_at + _table_bytes(step.columns, step.full_width, width)
    strip = down_at + _table_bytes(step.rows, step.full_height, height)
    turned = strip + LANES * padded(3 * step.columns)
    mixed = turned + LANES * padded(3 * step.columns)
    narrowed = mixed + LANES * pitch
    # For each output pixel: the first input pixel, the number of input pixels, and their weight or
    # the offset of their weights.
    across = carray(pointer(across_at), (width, 3), np.int32)
    down = carray(pointer(down_at), (height, 3), np.int32)
    across_weights, down_weights = across_at + 12 * width, down_at + 12 * height
    across_bits = _taps(step, step.columns, step.full_width, step.right, across, across_weights)
    down_bits = _taps(step, step.rows, step.full_height, step.down, down, down_weights)

    # Only the pixels that the window needs are read.
    left, first_row = across[0, 0], down[0, 0]
    right = min(step.columns, across[width - 1, 0] + across[width - 1, 1] + 1)
    rows = min(step.rows, down[height - 1, 0] + down[height - 1, 1] + 1) - first_row
    source = image + (step.top + first_row) * stride + 3 * (step.left + left)
    length = 3 * (right - left)
    source_pitch = padded(length)
    for top in range(0, rows, LANES):
        for row in range(top, min(top + LANES, rows)):
            copy(source + row * stride, strip + (row - top) * source_pitch, length)
        for at in range(0, length, TILE):
            transpose_tile(strip + at, source_pitch, turned + at * LANES, LANES)
        ahead = top + LANES
        for x in range(width):
            # Prefetch the next strip a little at a time.
            if x % 3 == 0 and ahead < min(rows, top + 2 * LANES):
                prefetch_row(source + ahead * stride, length)
                ahead += 1
            first, taps = turned + 3 * LANES * (across[x, 0] - left), across[x, 1]
            place = mixed + 3 * LANES * (width - 1 - x if step.is_mirrored else x)
            _blend(
                first, 3 * LANES, taps, across[x, 2], across_weights, across_bits, place, 3 * LANES
            )
        for at in range(0, 3 * width, LANES):
            for row in range(0, LANES, TILE):
                place = narrowed + (top + row) * pitch + at
                transpose_tile(mixed + at * LANES + row, LANES, place, pitch)

    for y in range(height):
        first, place = narrowed + (down[y, 0] - first_row) * pitch, target + y * 3 * width
        _blend(first, pitch, down[y, 1], down[y, 2], down_weights, down_bits, place, 3 * width)


@compiled
def prefetch_row(start: int, length: int) -> None:
    """Have the CPU start to fetch a row that will soon be read."""
    for at in range(0, min(length, 4096) + 63, 64):
        prefetch(start + at)


@compiled
def _blend(
    first: int, stride: int, taps: int, weight: int, table: int, bits: int, out: int, length: int
) -> None:
    """Blend `length` bytes of `taps` runs that lie `stride` apart."""
    if bits == TWO_TAPS:
        for at in range(0, length, LANES):
            blend_two(first + at, first + stride * (taps - 1) + at, weight, out + at)
    elif bits == FEW_TAPS:
        for at in range(0, length, 3 * LANES):
            blend_few(first + at, stride, taps, table + 2 * weight, out + at)
    else:
        for at in range(0, length, LANES):
            blend_many(first + at, stride, taps, table + 2 * weight, bits, out + at)


@compiled
def _table_bytes(before: int, after: int, kept: int) -> int:
    """Return the bytes for the taps of the widest filter, and for one pixel's float weights."""
    most = 6 * -(-before // after) + 1
    return padded(kept * (12 + 2 * most) + 8 * most)


@compiled
def _taps(step: Any, before: int, after: int, start: int, taps: np.ndarray, weights: int) -> int:
    """Fill in the taps of one axis, and return the precision of their weights."""
    kind, scale = step.kind, before / after
    is_mild = step.rows <= PLAIN_UP_TO * step.full_height
    if kind == Filter.MIXED_LINEAR:
        is_mild &= step.columns <= PLAIN_UP_TO * step.full_width
        kind = np.int32(Filter.LINEAR.value if is_mild else Filter.ANTIALIASED_LINEAR.value)
    elif kind == Filter.ANTIALIASED_LINEAR and scale <= 1 and not step.is_precise:
        kind = np.int32(Filter.LINEAR.value)
    shrinks = step.rows >= step.full_height and step.columns >= step.full_width
    if kind > Filter.LINEAR and (kind != Filter.AREA or shrinks):
        return _weighted_taps(kind, step.is_precise != 0, before, scale, start, taps, weights)
    # Accumulate the position as Pillow does, which decides ties at a pixel's edge.
    centre = scale / 2
    for _ in range(start):
        centre += scale
    for n in range(len(taps)):
        if kind == Filter.LINEAR:
            position = max((start + n + 0.5) * scale - 0.5, 0.0)
        elif kind == Filter.AREA:
            # Unless both sides shrink, OpenCV blends two pixels only at the edge between them.
            old = int((start + n) * scale)
            position = old + max(start + n + 1 - (old + 1) / scale, 0.0) % 1
        else:
            position = int(centre if kind == Filter.NEAREST else (start + n) * scale + 1e-9)
            centre += scale
        place = min(int(position * 256 + 0.5), 256 * (before - 1))
        taps[n, 0], taps[n, 1], taps[n, 2] = place >> 8, 1 + (place & 255 > 0), place & 255
    return TWO_TAPS


@compiled
def _weighted_taps(
    kind: int, is_precise: bool, before: int, scale: float, start: int, taps: np.ndarray, at: int
) -> int:
    """Compute Pillow's weights, and round them as torchvision does if they are to be precise."""
    spread = 1.0 if kind == Filter.CUBIC else max(scale, 1.0)
    reach = spread * (
        3 if kind == Filter.LANCZOS else 1 if kind == Filter.ANTIALIASED_LINEAR else 2
    )
    reach = scale / 2 + 0.5 if kind == Filter.AREA else reach
    most = 2 * math.ceil(reach) + 1
    weights = carray(pointer(at), len(taps) * most, np.int16)
    exact = carray(pointer(at + (2 * len(weights) + 7) // 8 * 8), most, np.float64)
    is_few, largest, bits = not is_precise and most <= MOST_FEW_TAPS, 0.0, 0
    # The largest weight decides the precision of all weights, so a first pass finds it.
    for _ in range(1 if is_few else 2):
        for n in range(len(taps)):
            centre = scale * (start + n + 0.5)
            low, high = math.floor(centre - reach + 0.5), int(centre + reach + 0.5)
            first = max(low, 0)
            count, total = min(min(high, before) - first, most), 0.0
            for k in range(count):
                exact[k] = _weight(kind, (first + k - centre + 0.5) / spread, scale)
            # OpenCV repeats the outermost pixels, and Pillow leaves out what lies beyond them.
            if kind == Filter.CUBIC:
                for pixel in range(low, 0):
                    exact[0] += _weight(kind, pixel - centre + 0.5, scale)
                for pixel in range(before, high):
                    exact[count - 1] += _weight(kind, pixel - centre + 0.5, scale)
            for k in range(count):
                total += exact[k]
            taps[n, 0], taps[n, 1], taps[n, 2] = first, count, n * most
            if is_few:
                round_to_sum(exact, count, total, 7, at + 2 * n * most)
                continue
            for k in range(count):
                largest = max(largest, exact[k] / total)
                weights[n * most + k] = math.floor(0.5 + exact[k] / total * (1 << bits))
        while not is_few and bits < 22 and int(0.5 + largest * (2 << bits)) < 1 << 15:
            bits += 1
    return FEW_TAPS if is_few else bits


@compiled
def round_to_sum(exact: np.ndarray, count: int, total: float, bits: int, out: int) -> None:
    """Write weights as int16 that add up to exactly 2 ** `bits`, by rounding their running sum."""
    weights, unit = carray(pointer(out), count, np.int16), (1 << bits) / total
    running, done = 0.5, 0
    for k in range(count):
        running += exact[k] * unit
        weights[k] = math.floor(running) - done
        done += weights[k]


@compiled
def _weight(kind: int, distance: float, scale: float) -> float:
    x = abs(distance)
    if kind == Filter.ANTIALIASED_LINEAR:
        return max(0.0, 1 - x)
    if kind == Filter.AREA:
        return min(max(scale / 2 + 0.5 - x * scale, 0.0), 1.0)
    if kind == Filter.LANCZOS:
        angle = math.pi * max(x, 1e-9)
        return 3 * math.sin(angle) * math.sin(angle / 3) / angle**2 if x < 3 else 0.0
    a = -0.75 if kind == Filter.CUBIC else -0.5
    if x < 1:
        return ((a + 2) * x - (a + 3)) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * a if x < 2 else 0.0
