"""Crop, resize, shift, flip, jitter and normalise a batch, compiled by numba. See `one_pass.py`.

A resize mixes whole rows, which vectorises. To mix columns, it first transposes them into rows.
An image is copied into scratch memory a strip at a time. That memory has room to spare, so the
vector instructions may overshoot, and they never touch an image itself or the output.

Nothing here may allocate, raise or call Python: the machine code has to run without numba.
"""

import numpy as np
from numba import carray

from stoker.images.compiled.simd import (
    LANES,
    TILE,
    blend_many,
    blend_two,
    clear,
    compiled,
    copy,
    mirror_pixels,
    pointer,
    prefetch,
    transpose_tile,
)

# Bilinear reads 2 x 2 pixels, so it aliases once it shrinks by much more than this.
PLAIN_UP_TO = 1.25
GREY = (0.2989, 0.587, 0.114)
BYTES, PACKED, PLANAR = range(3)  # The output: NHWC bytes, NHWC floats or NCHW floats.


def make_batch(
    count: int,
    height: int,
    width: int,
    form: int,
    is_bgr: int,
    images_at: int,
    windows_at: int,
    jitter_at: int,
    affine_at: int,
    out: int,
    scratch: int,
    room: int,
) -> int:
    """Returns 0 when done, the bytes of scratch that it needs if `room` is too little, or
    `-1 - n` if the box of image `n` is empty or starts outside it."""
    images = carray(pointer(images_at), (count, 3), np.int64)  # Address, height and width.
    windows = carray(pointer(windows_at), (count, 7), np.int64)
    tallest, widest = 1, 1
    for n in range(count):
        top, left = windows[n, 0], windows[n, 1]
        rows = min(windows[n, 2], images[n, 1] - top)
        columns = min(windows[n, 3], images[n, 2] - left)
        if min(top, left, rows - 1, columns - 1) < 0:
            return -1 - n
        tallest, widest = max(tallest, rows), max(widest, columns)

    pitch = _padded(3 * width)
    resized = scratch + 64 + -scratch % 64
    moved = resized + _padded(height * 3 * width)
    scales = moved + _padded(height * 3 * width)
    workspace = scales + 8 * pitch
    needed = workspace + _resize_bytes(tallest, widest, height, width) - scratch
    if needed > room:
        return needed
    affine = carray(pointer(affine_at), (2, 3), np.float32)  # Each channel's scale and shift.
    per_value = carray(pointer(scales), (2, pitch), np.float32)
    for at in range(3 * width if form == PACKED else 0):
        per_value[0, at], per_value[1, at] = affine[0, at % 3], affine[1, at % 3]

    for n in range(count):
        top, left, flip = windows[n, 0], windows[n, 1], windows[n, 4] != 0
        down, right = windows[n, 5], windows[n, 6]
        rows = min(windows[n, 2], images[n, 1] - top)
        columns = min(windows[n, 3], images[n, 2] - left)
        stride = 3 * images[n, 2]
        picture = images[n, 0] + top * stride + 3 * left
        if n + 1 < count:
            _prefetch_start(images[n + 1], windows[n + 1])

        is_moved = down != 0 or right != 0
        if rows != height or columns != width:
            mirror = flip and not is_moved
            _resize(picture, stride, rows, columns, mirror, resized, height, width, workspace)
            picture, flip = resized, flip and not mirror
        elif stride != 3 * width:
            for y in range(height):
                copy(picture + y * stride, resized + y * 3 * width, 3 * width)
            picture = resized
        elif flip or is_moved:
            copy(picture, resized, height * 3 * width)
            picture = resized
        if flip or is_moved:
            _move(resized, height, width, flip, down, right, moved)
            picture = moved
        if jitter_at:
            factors = carray(pointer(jitter_at + 24 * n), 3, np.float64)
            target = moved if picture != moved else resized
            _jitter(picture, height * width, factors, target)
            picture = target

        if form == BYTES:
            copy(picture, out + n * height * width * 3, height * width * 3)
        elif form == PLANAR:
            _write_planar(picture, height * width, affine, is_bgr, out + n * height * width * 12)
        else:
            if is_bgr:
                target = moved if picture != moved else resized
                _swap_colours(picture, height * width, target)
                picture = target
            _write_packed(picture, height, 3 * width, per_value, out + n * height * width * 12)
    return 0


@compiled
def _padded(count: int) -> int:
    """With room for a vector to overshoot, and in whole cache lines."""
    return (count + LANES + 63) // 64 * 64


@compiled
def _bytes(address: int, count: int) -> np.ndarray:
    return carray(pointer(address), count, np.uint8)


@compiled
def _prefetch_row(start: int, length: int) -> None:
    for at in range(0, min(length, 4096) + 63, 64):
        prefetch(start + at)


@compiled
def _prefetch_start(image: np.ndarray, window: np.ndarray) -> None:
    """The first strip of the image that comes next."""
    stride, length = 3 * image[2], 3 * min(window[3], image[2])
    start = image[0] + window[0] * stride + 3 * window[1]
    if length == stride and length * LANES <= 4096:
        _prefetch_row(start, length * LANES)
    else:
        for row in range(LANES):
            _prefetch_row(start + row * stride, length)


@compiled
def _most_taps(before: int, after: int) -> int:
    """The most pixels along a side that go into one."""
    return 2 * ((before + after - 1) // after) + 1


@compiled
def _table_bytes(before: int, after: int) -> int:
    """Enough for a side of up to `before` pixels."""
    return _padded(12 * after + 2 * (2 * before + 3 * after))


@compiled
def _resize_bytes(rows: int, columns: int, height: int, width: int) -> int:
    strips = LANES * (2 * _padded(3 * columns) + _padded(3 * width))
    tables = _table_bytes(rows, height) + _table_bytes(columns, width)
    return strips + tables + (rows + LANES) * _padded(3 * width)


@compiled
def _resize(
    source: int,
    stride: int,
    rows: int,
    columns: int,
    mirror: bool,
    target: int,
    height: int,
    width: int,
    workspace: int,
) -> None:
    """First the width and then the height, as torchvision does."""
    source_pitch, pitch = _padded(3 * columns), _padded(3 * width)
    strip = workspace
    turned = strip + LANES * source_pitch
    mixed = turned + LANES * source_pitch
    across_at = mixed + LANES * pitch
    down_at = across_at + _table_bytes(columns, width)
    narrowed = down_at + _table_bytes(rows, height)
    across = carray(pointer(across_at), (width, 3), np.int32)
    down = carray(pointer(down_at), (height, 3), np.int32)
    across_weights, down_weights = across_at + 12 * width, down_at + 12 * height

    is_plain = rows <= PLAIN_UP_TO * height and columns <= PLAIN_UP_TO * width
    across_bits = down_bits = 0
    if is_plain:
        _bilinear_taps(columns, across)
        _bilinear_taps(rows, down)
    else:
        across_bits = _antialiased_taps(columns, across, across_weights)
        down_bits = _antialiased_taps(rows, down, down_weights)

    for top in range(0, rows, LANES):
        for row in range(top, min(top + LANES, rows)):
            copy(source + row * stride, strip + (row - top) * source_pitch, 3 * columns)
        for at in range(0, 3 * columns, TILE):
            transpose_tile(strip + at, source_pitch, turned + at * LANES, LANES)
        ahead = top + LANES
        for x in range(width):
            if x % 3 == 0 and ahead < min(rows, top + 2 * LANES):  # The next strip, bit by bit.
                _prefetch_row(source + ahead * stride, 3 * columns)
                ahead += 1
            first, taps, weight = turned + 3 * LANES * across[x, 0], across[x, 1], across[x, 2]
            place = mixed + 3 * LANES * (width - 1 - x if mirror else x)
            for at in range(0, 3 * LANES, LANES):
                if is_plain:
                    blend_two(first + at, first + 3 * LANES * (taps - 1) + at, weight, place + at)
                else:
                    weights = across_weights + 2 * weight
                    blend_many(first + at, 3 * LANES, taps, weights, across_bits, place + at)
        for at in range(0, 3 * width, LANES):
            for row in range(0, LANES, TILE):
                place = narrowed + (top + row) * pitch + at
                transpose_tile(mixed + at * LANES + row, LANES, place, pitch)

    for y in range(height):
        start, taps, weight = down[y, 0], down[y, 1], down[y, 2]
        first, place = narrowed + start * pitch, target + y * 3 * width
        if is_plain:
            for at in range(0, 3 * width, LANES):
                blend_two(first + at, first + pitch * (taps - 1) + at, weight, place + at)
        else:
            weights = down_weights + 2 * weight
            for at in range(0, 3 * width, LANES):
                blend_many(first + at, pitch, taps, weights, down_bits, place + at)


@compiled
def _bilinear_taps(before: int, taps: np.ndarray) -> None:
    """For each new pixel: the first old one, their number, and the second's share in 256ths."""
    scale = before / len(taps)
    for n in range(len(taps)):
        place = min(int(max((n + 0.5) * scale - 0.5, 0.0) * 256 + 0.5), 256 * (before - 1))
        taps[n, 0], taps[n, 1], taps[n, 2] = place >> 8, 1 + (place & 255 > 0), place & 255


@compiled
def _antialiased_taps(before: int, taps: np.ndarray, weights_at: int) -> int:
    """For each new pixel: the first old one, their number, and where their weights start.

    The triangle filter and its rounding are torchvision's. Returns the weights' number of bits.
    """
    scale, most = before / len(taps), _most_taps(before, len(taps))
    reach = max(scale, 1.0)
    weights = carray(pointer(weights_at), len(taps) * most, np.int16)
    largest, bits = 0.0, 0
    for writes in (False, True):  # The largest weight decides how many bits all of them get.
        for n in range(len(taps)):
            centre = scale * (n + 0.5)
            first = max(int(centre - reach + 0.5), 0)
            count = min(min(int(centre + reach + 0.5), before) - first, most)
            total = peak = 0.0
            for k in range(count):
                weight = _triangle(first + k, centre, 1 / reach)
                total, peak = total + weight, max(peak, weight)
            largest = max(largest, peak / total)
            for k in range(count if writes else 0):
                weight = _triangle(first + k, centre, 1 / reach) / total
                weights[n * most + k] = int(0.5 + weight * (1 << bits))
            taps[n, 0], taps[n, 1], taps[n, 2] = first, count, n * most
        while bits < 22 and int(0.5 + largest * (2 << bits)) < 1 << 15:
            bits += 1
    return bits


@compiled
def _triangle(pixel: int, centre: float, slope: float) -> float:
    return max(0.0, 1 - abs((pixel - centre + 0.5) * slope))


@compiled
def _move(
    source: int, height: int, width: int, flip: bool, down: int, right: int, target: int
) -> None:
    """Look so far `down` and `right` in the picture, with black beyond it, and then mirror that.

    It writes from start to end, so whatever overshoots is written over.
    """
    start, stop = max(0, -right), min(width, width - right)  # The columns that are not black.
    length, margin = 3 * (stop - start), 3 * (width - stop if flip else start)
    for y in range(height):
        place, done = target + 3 * y * width, 0
        if 0 <= y + down < height and length > 0:
            row = source + 3 * ((y + down) * width + start + right)
            for at in range(0, margin, LANES):
                clear(place + at)
            if flip:
                for at in range(0, length, TILE // 3 * 3):
                    mirror_pixels(row + length - at, place + margin + at)
            else:
                for at in range(0, length, LANES):
                    copy(row + at, place + margin + at, LANES)
            done = margin + length
        for at in range(done, 3 * width, LANES):
            clear(place + at)


@compiled
def _jitter(source: int, count: int, factors: np.ndarray, target: int) -> None:
    """Brightness, contrast and saturation are linear, so they are one blend, clipped once."""
    values, out = _bytes(source, 3 * count), _bytes(target, 3 * count)
    reds = greens = blues = np.int64(0)
    for start in range(0, count, 1 << 16):  # Sums in 32 bits are twice as fast.
        part = _bytes(source + 3 * start, 3 * min(count - start, 1 << 16))
        r = g = b = np.int32(0)
        for n in range(len(part) // 3):
            r, g = np.int32(r + part[3 * n]), np.int32(g + part[3 * n + 1])
            b = np.int32(b + part[3 * n + 2])
        reds, greens, blues = reds + r, greens + g, blues + b
    mean = (GREY[0] * reds + GREY[1] * greens + GREY[2] * blues) / count
    brightness, contrast, saturation = factors[0], factors[1], factors[2]
    of_colour = np.float32(brightness * contrast * saturation)
    grey = brightness * contrast * (1 - saturation)
    of_red, of_green = np.float32(grey * GREY[0]), np.float32(grey * GREY[1])
    of_blue = np.float32(grey * GREY[2])
    offset = np.float32(mean * brightness * (1 - contrast) + 0.5)
    for n in range(count):
        red, green = np.float32(values[3 * n]), np.float32(values[3 * n + 1])
        blue = np.float32(values[3 * n + 2])
        shared = of_red * red + of_green * green + of_blue * blue + offset
        out[3 * n] = _clipped(of_colour * red + shared)
        out[3 * n + 1] = _clipped(of_colour * green + shared)
        out[3 * n + 2] = _clipped(of_colour * blue + shared)


@compiled
def _clipped(value: np.float32) -> np.int32:
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@compiled
def _swap_colours(source: int, count: int, target: int) -> None:
    values, out = _bytes(source, 3 * count), _bytes(target, 3 * count)
    for n in range(count):
        for channel in range(3):
            out[3 * n + channel] = values[3 * n + 2 - channel]


@compiled
def _write_planar(source: int, count: int, affine: np.ndarray, is_bgr: int, target: int) -> None:
    values = _bytes(source, 3 * count)
    first, last = (2, 0) if is_bgr else (0, 2)
    reds = carray(pointer(target + 4 * count * first), count, np.float32)
    greens = carray(pointer(target + 4 * count), count, np.float32)
    blues = carray(pointer(target + 4 * count * last), count, np.float32)
    scale = affine[0, first], affine[0, 1], affine[0, last]
    shift = affine[1, first], affine[1, 1], affine[1, last]
    for n in range(count):
        red, green, blue = values[3 * n], values[3 * n + 1], values[3 * n + 2]
        reds[n] = np.float32(red) * scale[0] + shift[0]
        greens[n] = np.float32(green) * scale[1] + shift[1]
        blues[n] = np.float32(blue) * scale[2] + shift[2]


@compiled
def _write_packed(source: int, rows: int, length: int, affine: np.ndarray, target: int) -> None:
    scales, shifts = affine[0], affine[1]
    for y in range(rows):
        values = _bytes(source + y * length, length)
        out = carray(pointer(target + 4 * y * length), length, np.float32)
        for at in range(length):
            out[at] = np.float32(values[at]) * scales[at] + shifts[at]
