"""`Op.MOVE` and `Op.WARP` for RGB bytes, and all three geometric instructions for masks.

numba compiles this file.
"""

# NumPy's scalar types stand for machine types here, which mypy cannot follow.
# mypy: disable-error-code="operator, assignment, arg-type"

import math
from typing import Any

import numpy as np
from numba import carray

from stoker.images.compiled.instructions import IGNORE, INSTRUCTION, Border, Filter, Op
from stoker.images.compiled.simd import (
    LANES,
    PIXELS,
    TILE,
    bytes_at,
    compiled,
    copy,
    mirror_pixels,
    padded,
    pointer,
    sample_between,
    sample_nearest,
)

# A warp first adds a margin of this many pixels to its input, so that no tap needs a bounds check.
MARGIN = 4
sample_linear, sample_cubic = sample_between(2), sample_between(4)


@compiled
def shift(
    source: int,
    size: tuple[int, int],
    window: tuple[int, int, int, int],
    directions: tuple[int, int],
    border: int,
    fill_row: int,
    target: int,
) -> None:
    """Copy a window (top, left, height, width) of an image, which may reach beyond its edges.

    A direction of -1 mirrors the window along y or x. `fill_row` is a row of the fill colour.
    The result is written from start to end, so whatever overshoots is written over.
    """
    (rows, columns), (top, left, height, width) = size, window
    start, stop = min(max(0, -left), width), max(min(width, columns - left), 0)
    length, is_mirrored = 3 * max(stop - start, 0), directions[1] < 0
    margin = min(3 * (width - stop if is_mirrored else start), 3 * width - length)
    repeats_image = Border.HARD_FILL < border < Border.NONE
    for y in range(height):
        place = target + 3 * y * width
        row = folded(top + (height - 1 - y if directions[0] < 0 else y), rows, border)
        if row < 0:
            for at in range(0, 3 * width, LANES):
                copy(fill_row + at, place + at, LANES)
            continue
        row = source + 3 * row * columns
        for at in range(0, margin, LANES):
            copy(fill_row + at, place + at, LANES)
        if is_mirrored:
            for at in range(0, length, TILE // 3 * 3):
                mirror_pixels(row + 3 * (left + stop) - at, place + margin + at)
        else:
            for at in range(0, length, LANES):
                copy(row + 3 * (left + start) + at, place + margin + at, LANES)
        for at in range(margin + length, 3 * width, LANES):
            copy(fill_row + at, place + at, LANES)
        if repeats_image:
            for outside in range(width - length // 3):
                x = outside if outside < margin // 3 else outside + length // 3
                column = folded(left + (width - 1 - x if is_mirrored else x), columns, border)
                copy(row + 3 * column, place + 3 * x, 3)


@compiled
def folded(index: int, length: int, border: int) -> int:
    """Map an index to a pixel according to a `Border`, or return -1 for the fill colour."""
    if 0 <= index < length:
        return index
    if border <= Border.HARD_FILL:
        return -1
    if border == Border.REFLECT and length > 1:
        index %= 2 * length - 2
        return min(index, 2 * length - 2 - index)
    if border == Border.SYMMETRIC:
        index %= 2 * length
        return min(index, 2 * length - 1 - index)
    return min(max(index, 0), length - 1)


@compiled
def warp_bytes(rows: int, columns: int, step: Any) -> int:
    """Return how much scratch memory `warp` needs."""
    with_margins = 3 * (rows + 3 * MARGIN) * (columns + 2 * MARGIN)
    return (
        3 * padded(4 * step.width)
        + padded(3 * max(columns + 2 * MARGIN, step.width))
        + padded(with_margins)
        + 64
    )


@compiled
def warp(source: int, rows: int, columns: int, step: Any, target: int, workspace: int) -> None:
    """Apply `Op.MOVE` or `Op.WARP` to an image that lies in scratch memory."""
    height, width, m = np.int64(step.height), np.int64(step.width), step.matrix
    pitch, values = padded(4 * width), workspace
    offsets = values + 64
    fill_row = offsets + 3 * pitch
    fill = bytes_at(fill_row, 3 * max(columns + 2 * MARGIN, width))
    red, green, blue = np.uint8(step.fill[0]), np.uint8(step.fill[1]), np.uint8(step.fill[2])
    for x in range(len(fill) // 3):
        fill[3 * x], fill[3 * x + 1], fill[3 * x + 2] = red, green, blue
    if step.op == Op.MOVE and m[0, 0]:
        top = int(m[1, 2]) - (height if m[1, 1] < 0 else 0)
        left = int(m[0, 2]) - (width if m[0, 0] < 0 else 0)
        window, directions = (top, left, height, width), (int(m[1, 1]), int(m[0, 0]))
        shift(source, (rows, columns), window, directions, step.border, fill_row, target)
        return

    is_nearest = step.op == Op.MOVE or step.kind <= Filter.NEAREST_CORNER
    framed, stride = fill_row + padded(len(fill)), 3 * (columns + 2 * MARGIN)
    window = -MARGIN, -MARGIN, rows + 2 * MARGIN, columns + 2 * MARGIN
    repeats = step.border == Border.HARD_FILL and not is_nearest
    border = Border.REPEAT.value if repeats else step.border
    shift(source, (rows, columns), window, (1, 1), border, fill_row, framed)
    # Pixels beyond a hard edge are read from some rows of the fill colour, below the image.
    for y in range(MARGIN):
        copy(fill_row, framed + (window[2] + y) * stride, stride)
    numbers = carray(pointer(values), 2, np.float32)
    numbers[0], numbers[1] = step.bias, -0.75 if step.kind == Filter.CUBIC else -1
    taps = 1 if is_nearest else 2 if step.kind == Filter.LINEAR else 4
    for y in range(height):
        _locate_row(step, y, rows, columns, taps, offsets, pitch)
        for x in range(0, width, PIXELS):
            at, place = offsets + 4 * x, target + 3 * (y * width + x)
            if taps == 1:
                sample_nearest(framed, at, place)
            elif taps == 2:
                sample_linear(framed, stride, at, at + pitch, pitch, values, place)
            else:
                sample_cubic(framed, stride, at, at + pitch, pitch, values, place)


@compiled
def _locate_row(
    step: Any, y: int, rows: int, columns: int, taps: int, out: int, pitch: int
) -> None:
    """Write the offset of each pixel's first tap, and its fractional position in x and y."""
    count, m, half = (step.width + PIXELS - 1) // PIXELS * PIXELS, step.matrix, np.float32(0.5)
    offsets = carray(pointer(out), count, np.int32)
    xs, ys = (
        carray(pointer(out + pitch), count, np.float32),
        carray(pointer(out + 2 * pitch), count, np.float32),
    )
    first_x, per_x = np.float32(m[0, 0] / 2 + m[0, 1] * (y + 0.5) + m[0, 2]), np.float32(m[0, 0])
    first_y, per_y = np.float32(m[1, 0] / 2 + m[1, 1] * (y + 0.5) + m[1, 2]), np.float32(m[1, 0])
    for x in range(count):
        along = np.float32(np.int32(x))
        xs[x], ys[x] = first_x + per_x * along, first_y + per_y * along
    if m[2, 0] or m[2, 1]:
        first, per = np.float32(m[2, 0] / 2 + m[2, 1] * (y + 0.5) + m[2, 2]), np.float32(m[2, 0])
        for x in range(count):
            divisor = first + per * np.float32(np.int32(x))
            xs[x], ys[x] = xs[x] / divisor, ys[x] / divisor
    if step.border in (Border.REFLECT, Border.SYMMETRIC):
        edge = half if step.border == Border.REFLECT else np.float32(0)
        _reflect(xs, edge, np.float32(max(2 * (columns - 2 * edge), 1)))
        _reflect(ys, edge, np.float32(max(2 * (rows - 2 * edge), 1)))

    right, bottom, stride = (
        np.float32(columns),
        np.float32(rows),
        np.int32(3 * (columns + 2 * MARGIN)),
    )
    least, is_hard = np.float32(-2), step.border == Border.HARD_FILL and taps > 1
    most_x, most_y = right + np.float32(2), bottom + np.float32(2)
    to_first = np.float32(0 if taps == 1 else 0.5)
    corner = np.int32((MARGIN - (taps == 4)) * (stride + 3))
    outside = np.int32((rows + 2 * MARGIN) * stride)
    for x in range(count):
        across, down = xs[x], ys[x]
        is_inside = (across >= 0) & (across < right) & (down >= 0) & (down < bottom)
        # Written like this, the clipping also catches NaN.
        across, down = across if across > least else least, down if down > least else least
        across = (across if across < most_x else most_x) - to_first
        down = (down if down < most_y else most_y) - to_first
        column, row = np.floor(across), np.floor(down)
        xs[x], ys[x] = across - column, down - row
        offset = np.int32(np.int32(row) * stride + np.int32(column) * np.int32(3) + corner)
        offsets[x] = outside if is_hard & ~is_inside else offset


@compiled
def _reflect(places: np.ndarray, edge: np.float32, period: np.float32) -> None:
    inverse = np.float32(1) / period
    for x in range(len(places)):
        place = places[x] - edge
        places[x] = edge + abs(place - period * np.floor(place * inverse + np.float32(0.5)))


def move_masks(
    count: int,
    masks_at: int,
    images_at: int,
    steps_at: int,
    slots: int,
    are_indices: int,
    as_library: int,
    out: int,
    scratch: int,
    room: int,
) -> int:
    """Transform each mask like its image, by nearest neighbour, into consecutive `int64` arrays.

    A mask is `uint8`, or `int32` if `are_indices` is set, and its resolution may differ from its
    image's. Padding is `IGNORE`, unless `as_library` asks for the library's own fill and filter.
    For indices, padding is `-1 - fill`. The result is 0 on success, or the number of bytes of
    scratch memory that are needed.
    """
    masks = carray(pointer(masks_at), (count, 3), np.int64)
    images = carray(pointer(images_at), (count, 3), np.int64)
    steps = carray(pointer(steps_at), (count, slots), INSTRUCTION)
    largest = widest = 0
    for n in range(count):
        for slot in range(slots):
            step = steps[n, slot]
            largest, widest = max(largest, step.height * step.width), max(widest, step.width)
            if step.op == Op.END:
                break
    size, table = padded(4 * largest), scratch + -scratch % 64
    needed = 64 + 2 * padded(4 * widest) + 2 * size
    if needed > room:
        return needed
    spare = table + 2 * padded(4 * widest)
    for n in range(count):
        source, rows, columns, is_wide = masks[n, 0], masks[n, 1], masks[n, 2], are_indices != 0
        scales, target = (rows / images[n, 1], columns / images[n, 2]), spare
        for slot in range(slots):
            step = steps[n, slot]
            is_same = step.op == Op.END and rows == step.height and columns == step.width
            if step.op > Op.WARP or is_same:
                if is_same:
                    break
                continue
            fill = step.mask_fill if as_library else IGNORE
            result = carray(pointer(target), (step.height, step.width), np.int32)
            to_corner = as_library != 0 and step.mask_kind == Filter.NEAREST_CORNER
            if is_wide:
                wide = carray(pointer(source), (rows, columns), np.int32)
                _move_mask(
                    wide, step, scales, to_corner, -1 - fill if are_indices else fill, table, result
                )
            else:
                narrow = carray(pointer(source), (rows, columns), np.uint8)
                _move_mask(narrow, step, scales, to_corner, fill, table, result)
            source, rows, columns, is_wide = target, step.height, step.width, True
            scales, target = (1.0, 1.0), 2 * spare + size - target
            if step.op == Op.END:
                break
        final = carray(pointer(out), rows * columns, np.int64)
        if is_wide:
            _widen(carray(pointer(source), len(final), np.int32), final)
        else:
            _widen(bytes_at(source, len(final)), final)
        out += 8 * len(final)
    return 0


@compiled
def _widen(values: np.ndarray, out: np.ndarray) -> None:
    for at in range(len(out)):
        out[at] = values[at]


@compiled
def _move_mask(
    mask: np.ndarray,
    step: Any,
    scales: tuple[float, float],
    to_corner: bool,
    fill: int,
    table: int,
    out: np.ndarray,
) -> None:
    """Apply one instruction. `Op.END` only brings the mask to its image's resolution."""
    (rows, columns), (height, width), m = mask.shape, out.shape, step.matrix
    border = Border.REPEAT.value if step.op <= Op.RESIZE else step.border
    xs = carray(pointer(table), width, np.int32)
    ys = carray(pointer(table + padded(4 * width)), width, np.int32)
    a, b, c, d, e, f, g, h, i = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0
    if step.op != Op.END:
        a, b, c, d, e, f = m[0, 0], m[0, 1], m[0, 2], m[1, 0], m[1, 1], m[1, 2]
        g, h, i = m[2, 0], m[2, 1], m[2, 2]
    if to_corner and step.op == Op.RESIZE:
        c, f = c - abs(a) / 2, f - abs(e) / 2
    # A pixel's centre may lie on an edge, so it is nudged.
    a, b, c = a * scales[1], b * scales[1], c * scales[1] + 1e-7
    d, e, f = d * scales[0], e * scales[0], f * scales[0] + 1e-7
    is_upright = not (b or d or g or h)
    for x in range(width if is_upright else 0):
        xs[x] = folded(math.floor(a * (x + 0.5) + c), columns, border)
    for y in range(height):
        if is_upright:
            row = folded(math.floor(e * (y + 0.5) + f), rows, border)
            for x in range(width):
                out[y, x] = mask[np.uint32(row), np.uint32(xs[x])] if (row | xs[x]) >= 0 else fill
            continue
        for x in range(width):
            u, v = np.int32(x) + 0.5, y + 0.5
            inverse = 1 / (g * u + h * v + i)
            xs[x] = np.floor(min(max((a * u + b * v + c) * inverse, -1e9), 1e9))
            ys[x] = np.floor(min(max((d * u + e * v + f) * inverse, -1e9), 1e9))
        for x in range(width):
            row, column = folded(ys[x], rows, border), folded(xs[x], columns, border)
            out[y, x] = mask[np.uint32(row), np.uint32(column)] if (row | column) >= 0 else fill
