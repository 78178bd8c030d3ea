"""The compiled executor: run each sample's instructions on its 8-bit image, and write the result.

numba compiles this file. Nothing here may allocate, raise or call Python, since the machine code
has to run without numba. `calls.py` makes every address that it is given.
"""

# NumPy's scalar types stand for machine types here, which mypy cannot follow.
# mypy: disable-error-code="operator, assignment, arg-type"

import math
from typing import Any

import numpy as np
from numba import carray

from stoker.images.compiled import colours
from stoker.images.compiled.colours import GREY
from stoker.images.compiled.instructions import (
    BYTES,
    INSTRUCTION,
    ONE_PLANE,
    PACKED,
    PLANES,
    Noise,
    Op,
    Tone,
)
from stoker.images.compiled.resize import prefetch_row, resize, resize_bytes, round_to_sum
from stoker.images.compiled.simd import (
    LANES,
    PIXELS,
    blend_few,
    blend_many,
    bytes_at,
    compiled,
    copy,
    hashed,
    map_pixels,
    map_values,
    padded,
    pointer,
    write_planes,
)
from stoker.images.compiled.warp import shift, warp, warp_bytes

linear, solarize = map_values(colours.linear), map_values(colours.solarize)
solarize_add, posterize = map_values(colours.solarize_add), map_values(colours.posterize)
saturation, jitter = map_pixels(colours.saturation), map_pixels(colours.jitter)
hue, pillow_hue = map_pixels(colours.hue), map_pixels(colours.pillow_hue)
opencv_hsv, scale_channels = map_pixels(colours.opencv_hsv), map_pixels(colours.scale_channels)

# Enough for three histograms and lookup tables, or for the weights of a blur.
TABLE_BYTES = 8192
MOST_RADIUS = 255


def run_instructions(
    count: int,
    images_at: int,
    channels: int,
    steps_at: int,
    slots: int,
    form: int,
    is_bgr: int,
    affine_at: int,
    targets_at: int,
    may_stream: int,
    scratch: int,
    room: int,
) -> int:
    """Augment each image, and write it to its target address in the output format `form`.

    Floats are scaled and shifted by the six numbers at `affine_at`. The result is 0 on success, or
    the number of bytes of scratch memory that are needed if `room` is too small.
    """
    # Each image's address, height and width.
    images = carray(pointer(images_at), (count, 3), np.int64)
    steps = carray(pointer(steps_at), (count, slots), INSTRUCTION)
    targets = carray(pointer(targets_at), count, np.int64)
    picture_bytes, work_bytes, widest = _sizes(images, channels, steps)
    first = scratch + 128 + -scratch % 64
    table = first + 2 * picture_bytes
    scales = table + TABLE_BYTES
    workspace = scales + 2 * padded(12 * widest)
    needed = workspace + work_bytes - scratch
    if needed > room:
        return needed
    affine = carray(pointer(affine_at), (2, 3), np.float32)
    per_value = carray(pointer(scales), (2, padded(12 * widest) // 4), np.float32)
    for at in range(3 * widest if form == PACKED else 0):
        per_value[0, at], per_value[1, at] = affine[0, at % 3], affine[1, at % 3]

    for n in range(count):
        if n + 1 < count:
            _prefetch_start(images[n + 1], steps[n + 1, 0], channels)
        picture, height, width, spare = images[n, 0], images[n, 1], images[n, 2], first
        # Only a resize reads an image in place. Other steps may read past its end, so they get a
        # copy.
        if channels != 3 or steps[n, 0].op != Op.RESIZE:
            _copy_as_rgb(picture, height * width, channels, first)
            picture, spare = first, first + picture_bytes
        end = last = 0
        while steps[n, end].op != Op.END:
            end += 1
            # Boxes that are filled last are written to the float output, which needs no rounding.
            last = end if form == BYTES or steps[n, end - 1].op != Op.FILL else last
        for slot in range(last):
            step = steps[n, slot]
            if step.op == Op.TONE:
                _tone(picture, height * width, step, table)
            elif step.op == Op.FILL:
                _fill_bytes(picture, width, step)
            else:
                if step.op == Op.RESIZE:
                    resize(picture, 3 * width, step, spare, workspace)
                elif step.op == Op.BLUR:
                    _blur(picture, step, spare, table, workspace)
                elif step.op == Op.SHARPEN:
                    _sharpen(picture, step, spare)
                else:
                    warp(picture, height, width, step, spare, workspace)
                picture, spare = spare, 2 * first + picture_bytes - spare
                height, width = np.int64(step.height), np.int64(step.width)

        if form == BYTES:
            copy(picture, targets[n], 3 * height * width)
        elif form == PACKED:
            if is_bgr:
                _swap_colours(picture, height * width)
            _write_packed(picture, height, 3 * width, per_value, targets[n])
        else:
            streams = may_stream != 0 and (targets[n] | 4 * height * width) % 64 == 0
            _write_planar(
                picture, height * width, form, affine, is_bgr != 0, streams, table, targets[n]
            )
        for slot in range(last, end):
            _fill_floats(targets[n], steps[n, slot], form, affine, is_bgr != 0)
    return 0


@compiled
def _sizes(images: np.ndarray, channels: int, steps: Any) -> tuple[int, int, int]:
    """Return the bytes of an intermediate image and of a workspace, and the largest width."""
    pixels = work = widest = 0
    for n in range(len(images)):
        height, width = images[n, 1], images[n, 2]
        if channels != 3 or steps[n, 0].op != Op.RESIZE:
            pixels = max(pixels, height * width)
        for slot in range(steps.shape[1]):
            step = steps[n, slot]
            if step.op == Op.END:
                break
            if step.op == Op.RESIZE:
                work = max(work, resize_bytes(step))
            elif step.op <= Op.WARP:
                work = max(work, warp_bytes(height, width, step))
            elif step.op == Op.BLUR:
                margins = 2 * min(int(max(step.values[1], step.values[2])), MOST_RADIUS)
                work = max(work, 2 * padded(3 * (height + margins) * (width + margins) + 256))
            height, width = np.int64(step.height), np.int64(step.width)
            pixels = max(pixels, height * width)
        widest = max(widest, width)
    return padded(3 * pixels + 192), work, widest


@compiled
def _prefetch_start(image: np.ndarray, step: Any, channels: int) -> None:
    """Prefetch the first strip of the next image into the CPU's cache."""
    if step.op != Op.RESIZE or channels != 3:
        prefetch_row(image[0], image[1] * image[2] * (channels or 3))
        return
    for row in range(step.top, step.top + LANES):
        prefetch_row(image[0] + 3 * (row * image[2] + step.left), 3 * step.columns)


@compiled
def _copy_as_rgb(source: int, count: int, channels: int, target: int) -> None:
    if channels == 3:
        copy(source, target, 3 * count)
        return
    apart, out = count if channels == PLANES else 0, bytes_at(target, 3 * count)
    reds, greens = bytes_at(source, count), bytes_at(source + apart, count)
    blues = bytes_at(source + 2 * apart, count)
    for n in range(count):
        red, green, blue = reds[n], greens[n], blues[n]
        out[3 * n], out[3 * n + 1], out[3 * n + 2] = red, green, blue


@compiled
def _tone(picture: int, pixels: int, step: Any, table: int) -> None:
    """Apply `Op.TONE` in place."""
    kind, count = step.kind, 3 * pixels
    # The formulas read the bias, and then their values.
    values = carray(pointer(table), 8, np.float32)
    values[0] = step.bias
    for index in range(7):
        values[1 + index] = step.values[index]
    if kind == Tone.CONTRAST:
        # A nonzero second value asks for the mean to be rounded, as Pillow rounds it.
        mean = _mean_grey(picture, pixels)
        values[2] = (math.floor(mean + 0.5) if values[2] else mean) * (1 - values[1])
    if kind in (Tone.LINEAR, Tone.CONTRAST):
        linear(picture, count, table)
    elif kind == Tone.SOLARIZE:
        solarize(picture, count, table)
    elif kind == Tone.SOLARIZE_ADD:
        solarize_add(picture, count, table)
    elif kind == Tone.POSTERIZE:
        posterize(picture, count, table)
    elif kind == Tone.SATURATION:
        saturation(picture, count, table)
    elif kind == Tone.HUE:
        hue(picture, count, table)
    elif kind == Tone.PILLOW_HUE:
        pillow_hue(picture, count, table)
    elif kind == Tone.OPENCV_HSV:
        opencv_hsv(picture, count, table)
    elif kind == Tone.JITTER:
        values[4] = _mean_grey(picture, pixels)
        jitter(picture, count, table)
    elif kind == Tone.AUTOCONTRAST:
        _stretch_to_extremes(picture, pixels, values, table + 64)
        scale_channels(picture, count, table)
    else:
        _look_up(picture, pixels, step, table)


@compiled
def _mean_grey(picture: int, pixels: int) -> float:
    reds = greens = blues = np.int64(0)
    # Sums in 32 bits are twice as fast.
    for start in range(0, pixels, 1 << 16):
        part = bytes_at(picture + 3 * start, 3 * min(pixels - start, 1 << 16))
        r = g = b = np.int32(0)
        for n in range(len(part) // 3):
            r, g = np.int32(r + part[3 * n]), np.int32(g + part[3 * n + 1])
            b = np.int32(b + part[3 * n + 2])
        reds, greens, blues = reds + r, greens + g, blues + b
    return (GREY[0] * reds + GREY[1] * greens + GREY[2] * blues) / pixels


@compiled
def _stretch_to_extremes(picture: int, pixels: int, values: np.ndarray, table: int) -> None:
    """Set the `values` that stretch each channel to the range 0 to 255."""
    # The extremes of each position in a run of 64 pixels vectorise well.
    run, image = 192, bytes_at(picture, 3 * pixels)
    lows, highs = bytes_at(table, run), bytes_at(table + run, run)
    for at in range(run):
        lows[at], highs[at] = 255, 0
    for start in range(0, len(image), run):
        part = bytes_at(picture + start, min(run, len(image) - start))
        for at in range(len(part)):
            lows[at], highs[at] = min(lows[at], part[at]), max(highs[at], part[at])
    for channel in range(3):
        low, high = 255, 0
        for at in range(channel, run, 3):
            low, high = min(low, lows[at]), max(high, highs[at])
        scale = 255 / (high - low) if high > low else 1.0
        values[1 + channel], values[4 + channel] = scale, -low * scale if high > low else 0


@compiled
def _look_up(picture: int, pixels: int, step: Any, table: int) -> None:
    """Apply gamma, or equalise each channel's histogram."""
    image, lookup = bytes_at(picture, 3 * pixels), carray(pointer(table), (3, 256), np.uint8)
    # Alternate between two histograms, because equal neighbours would stall on one counter.
    counts = carray(pointer(table + 1024), (6, 256), np.int32)
    if step.kind == Tone.GAMMA:
        for value in range(256):
            level = int((value / 255) ** np.float64(step.values[0]) * 255)
            lookup[0, value] = lookup[1, value] = lookup[2, value] = level
    else:
        for value in range(256):
            for channel in range(6):
                counts[channel, value] = 0
        for n in range(pixels // 2):
            for channel in range(6):
                counts[channel, image[6 * n + channel]] += 1
        for channel in range(3):
            counts[channel, image[3 * pixels - 3 + channel]] += pixels % 2
            for value in range(256):
                counts[channel, value] += counts[3 + channel, value]
            _equalising(counts[channel], pixels, step.kind == Tone.EQUALIZE, lookup[channel])
    for n in range(pixels):
        red, green, blue = image[3 * n], image[3 * n + 1], image[3 * n + 2]
        image[3 * n], image[3 * n + 1] = lookup[0, red], lookup[1, green]
        image[3 * n + 2] = lookup[2, blue]


@compiled
def _equalising(counts: np.ndarray, pixels: int, as_pillow: bool, lookup: np.ndarray) -> None:
    first, last, below = 0, 255, 0
    while not counts[first]:
        first += 1
    while not counts[last]:
        last -= 1
    step, rest = (pixels - counts[last]) // 255, pixels - counts[first]
    for value in range(256):
        level = value
        if as_pillow and step:
            level = (below + step // 2) // step
        below += counts[value]
        if not as_pillow and rest:
            level = round(max(below - counts[first], 0) * 255 / rest)
        lookup[value] = min(level, 255)


@compiled
def _blur(picture: int, step: Any, target: int, table: int, workspace: int) -> None:
    """Apply a Gaussian blur, first along x and then along y."""
    height, width, sigma = np.int64(step.height), np.int64(step.width), np.float64(step.values[0])
    # Taps that are further out than this contribute less than the rounding error.
    reach = min(int(3.3 * sigma + 0.3), MOST_RADIUS)
    across, down = min(int(step.values[1]), reach), min(int(step.values[2]), reach)
    rows, stride = height + 2 * down, 3 * (width + 2 * across)
    window, narrowed = (
        (-down, -across, rows, width + 2 * across),
        workspace + padded(rows * stride + 256),
    )
    shift(picture, (height, width), window, (1, 1), step.border, picture, workspace)
    _convolve(workspace, stride, 3, across, sigma, rows, 3 * width, narrowed, table)
    _convolve(narrowed, 3 * width, 3 * width, down, sigma, height, 3 * width, target, table)


@compiled
def _convolve(
    source: int,
    stride: int,
    apart: int,
    radius: int,
    sigma: float,
    rows: int,
    length: int,
    target: int,
    table: int,
) -> None:
    """Filter rows of `length` bytes with a Gaussian whose taps are `apart` bytes apart."""
    taps, total, bits = 2 * radius + 1, 0.0, 7 if radius <= 7 else 14
    exact = carray(pointer(table + 2048), taps, np.float64)
    for tap in range(taps):
        exact[tap] = math.exp(-0.5 * ((tap - radius) / sigma) ** 2)
        total += exact[tap]
    round_to_sum(exact, taps, total, bits, table)
    for y in range(rows):
        first, place = source + y * stride, target + y * length
        if bits == 7:
            for at in range(0, length, 3 * LANES):
                blend_few(first + at, apart, taps, table, place + at)
        else:
            for at in range(0, length, LANES):
                blend_many(first + at, apart, taps, table, bits, place + at)


@compiled
def _sharpen(picture: int, step: Any, target: int) -> None:
    """Sharpen as Pillow does, by extrapolating from a smoothed image. The border is unchanged."""
    stride, factor, bias = 3 * np.int64(step.width), step.values[0], step.bias
    copy(picture, target, stride * step.height)
    for y in range(1, step.height - 1):
        above, row = (
            bytes_at(picture + (y - 1) * stride, stride),
            bytes_at(picture + y * stride, stride),
        )
        below, out = (
            bytes_at(picture + (y + 1) * stride, stride),
            bytes_at(target + y * stride, stride),
        )
        for x in range(np.uint64(max(stride - 6, 0))):
            middle, right = x + np.uint64(3), x + np.uint64(6)
            total = np.int16(above[x] + above[middle] + above[right] + row[x] + row[right])
            total = np.int16(total + below[x] + below[middle] + below[right] + 5 * row[middle])
            smooth = np.floor(np.float32(total) * np.float32(1 / 13) + np.float32(0.5))
            out[middle] = _clipped((np.float32(row[middle]) - smooth) * factor + smooth + bias)


@compiled
def _clipped(value: np.float32) -> np.int32:
    return min(max(np.int32(value), np.int32(0)), np.int32(255))


@compiled
def _fill_bytes(picture: int, width: int, step: Any) -> None:
    first = picture + 3 * (step.top * width + step.left)
    row = bytes_at(first, 3 * step.columns)
    for at in range(len(row)):
        row[at] = _clipped(step.fill[at % 3] + np.float32(0.5))
    for y in range(1, step.rows):
        copy(first, first + 3 * y * width, len(row))


@compiled
def _fill_floats(target: int, step: Any, form: int, affine: np.ndarray, is_bgr: bool) -> None:
    pixels, apart = step.height * step.width, 3 if form == PACKED else 1
    for channel in range(1 if form == ONE_PLANE else 3):
        colour = 2 - channel if is_bgr else channel
        mean = step.fill[colour] * affine[0, channel] + affine[1, channel]
        # A fill of the mean colour must come out as exactly 0.
        mean, std = (
            mean if abs(mean) > 1e-5 else np.float32(0),
            step.values[colour] * affine[0, channel],
        )
        start = target + 4 * channel * (1 if form == PACKED else pixels)
        for y in range(step.top, step.top + step.rows):
            first = y * step.width + step.left
            row = carray(pointer(start + 4 * apart * first), apart * step.columns, np.float32)
            if step.kind == Noise.NONE:
                for x in range(step.columns):
                    row[np.uint64(apart * x)] = mean
            else:
                for x in range(step.columns):
                    noise = _normal(step.seed, channel * pixels + first + x)
                    row[np.uint64(apart * x)] = mean + std * noise


@compiled
def _normal(key: int, counter: int) -> np.float32:
    """Sample a normal variate from the sum of eight random bytes, with corrected tails."""
    bits = hashed(key, counter)
    bits = (bits & 0x00FF00FF00FF00FF) + (bits >> 8 & 0x00FF00FF00FF00FF)
    bits += bits >> 32
    z = (np.float32(np.int32(bits + (bits >> 16) & 0xFFFF)) - np.float32(1020)) * np.float32(
        1 / 209.02
    )
    return z * (np.float32(1 - 3 * 0.00625) + np.float32(0.00625) * z * z)


@compiled
def _swap_colours(picture: int, count: int) -> None:
    values = bytes_at(picture, 3 * count)
    for n in range(count):
        values[3 * n], values[3 * n + 2] = values[3 * n + 2], values[3 * n]


@compiled
def _write_planar(
    source: int,
    count: int,
    form: int,
    affine: np.ndarray,
    is_bgr: bool,
    streams: bool,
    table: int,
    target: int,
) -> None:
    image, values = bytes_at(source, 3 * count), carray(pointer(table), (2, 3), np.float32)
    first, last = (2, 0) if is_bgr else (0, 2)
    for row in range(2):
        values[row, 0], values[row, 1], values[row, 2] = (
            affine[row, first],
            affine[row, 1],
            affine[row, last],
        )
    planes = target + 4 * count * first, target + 4 * count, target + 4 * count * last
    done = 0 if form == ONE_PLANE else count // PIXELS * PIXELS
    write_planes(source, 3 * done, table, planes[0], planes[1], planes[2], streams)
    for channel in range(1 if form == ONE_PLANE else 3):
        plane = carray(
            pointer(target + 4 * count * (2 - channel if is_bgr else channel)), count, np.float32
        )
        scale, offset = values[0, channel], values[1, channel]
        for n in range(np.uint64(done), np.uint64(count)):
            plane[n] = np.float32(image[np.uint64(3) * n + np.uint64(channel)]) * scale + offset


@compiled
def _write_packed(source: int, rows: int, length: int, affine: np.ndarray, target: int) -> None:
    scales, shifts = affine[0], affine[1]
    for y in range(rows):
        values = bytes_at(source + y * length, length)
        out = carray(pointer(target + 4 * y * length), length, np.float32)
        for at in range(length):
            out[at] = np.float32(values[at]) * scales[at] + shifts[at]
