"""Locate images in the cache, and extract a batch's JPEG tiles. numba compiles this file.

`images/tiles.py` describes the format of a tiled image. Only `measure_tiled` validates it.
"""

import numpy as np
from numba import carray

from stoker.images.compiled.simd import compiled, copy, pointer

SIDE = 16  # The side of a tile, in pixels.
# The first of the eight restart markers, which are used in rotation.
RESTART = 0xD0


def locate_rows(
    count: int,
    rows_at: int,
    stored: int,
    shapes_at: int,
    axes: int,
    offsets_at: int,
    values_at: int,
    hot_at: int,
    hot_bytes: int,
    images_at: int,
) -> int:
    """Write each row's address, height and width. Return 1 if a row is not in the cache."""
    rows = carray(pointer(rows_at), count, np.int64)
    shapes = carray(pointer(shapes_at), (stored, axes), np.int32)
    offsets = carray(pointer(offsets_at), stored + 1, np.int64)
    images = carray(pointer(images_at), (count, 3), np.int64)
    for n in range(count):
        row = rows[n]
        if not 0 <= row < stored:
            return 1
        images[n, 0] = offsets[row] + (values_at if offsets[row + 1] > hot_bytes else hot_at)
        images[n, 1], images[n, 2] = shapes[row, 0], shapes[row, 1] if axes > 1 else 1
    return 0


def measure_tiled(count: int, images_at: int) -> int:
    """Replace each image's length in bytes with its height and width.

    The result is `-1 - n` if the tile index of image `n` does not add up to its length, or else 0.
    """
    images = carray(pointer(images_at), (count, 3), np.int64)
    for n in range(count):
        address, length = images[n, 0], images[n, 1]
        if length < 4:
            return -1 - n
        height, width = _number(address, 0), _number(address, 1)
        tiles = _tiles(height) * _tiles(width)
        if not 0 < 2 * tiles < length - 4 or 4 + 2 * tiles + _bytes_of(address, 0, tiles) != length:
            return -1 - n
        images[n, 1], images[n, 2] = height, width
    return 0


def count_tiles(count: int, images_at: int, boxes_at: int, totals_at: int) -> int:
    """Count the tiles under the boxes, their bytes, and the boxes' pixels."""
    images = carray(pointer(images_at), (count, 3), np.int64)
    boxes = carray(pointer(boxes_at), (count, 4), np.int64)
    totals = carray(pointer(totals_at), 3, np.int64)
    totals[0] = totals[1] = totals[2] = 0
    for n in range(count):
        top, left, bottom, right = _edges(images[n], boxes[n])
        for row in range(top // SIDE, _tiles(bottom)):
            before = row * _tiles(images[n, 2])
            totals[0] += _tiles(right) - left // SIDE
            totals[1] += _bytes_of(images[n, 0], before + left // SIDE, before + _tiles(right))
        totals[2] += (bottom - top) * (right - left)
    return 0


def join_tiles(count: int, images_at: int, boxes_at: int, start: int, stop: int, out: int) -> int:
    """Write the boxes' tiles from `start` to `stop`, each followed by a restart marker.

    The result is the address after the last byte that was written.
    """
    images = carray(pointer(images_at), (count, 3), np.int64)
    boxes = carray(pointer(boxes_at), (count, 4), np.int64)
    place = 0
    for n in range(count):
        address, across = images[n, 0], _tiles(images[n, 2])
        top, left, bottom, right = _edges(images[n], boxes[n])
        source, passed = address + 4 + 2 * across * _tiles(images[n, 1]), 0
        for row in range(top // SIDE, _tiles(bottom)):
            first, last = row * across + left // SIDE, row * across + _tiles(right)
            source, passed = source + _bytes_of(address, passed, first), last
            for tile in range(first, last):
                length = _number(address, 2 + tile)
                if start <= place < stop:
                    copy(source, out, length)
                    marker = carray(pointer(out + length), 2, np.uint8)
                    marker[0], marker[1] = 0xFF, RESTART + (place - start) % 8
                    out += length + 2
                source, place = source + length, place + 1
    return out


def cut_boxes(count: int, images_at: int, boxes_at: int, sheet: int, across: int, out: int) -> int:
    """Copy each box out of a sheet of decoded tiles, which has `across` tiles in a row.

    The image table is updated to point to the copies.
    """
    images = carray(pointer(images_at), (count, 3), np.int64)
    boxes = carray(pointer(boxes_at), (count, 4), np.int64)
    stride, place = 3 * SIDE * across, 0
    for n in range(count):
        top, left, bottom, right = _edges(images[n], boxes[n])
        images[n, 0], images[n, 1], images[n, 2] = out, bottom - top, right - left
        length = 3 * (right - left)
        for row in range(top // SIDE, _tiles(bottom)):
            first, last = max(top, row * SIDE), min(bottom, (row + 1) * SIDE)
            shelf, at, done = place // across, 3 * (place % across * SIDE + left % SIDE), 0
            while done < length:  # A row of tiles may wrap around to the sheet's next row.
                part = min(length - done, stride - at)
                for y in range(first, last):
                    source = sheet + (shelf * SIDE + y % SIDE) * stride + at
                    copy(source, out + (y - top) * length + done, part)
                shelf, at, done = shelf + 1, 0, done + part
            place += _tiles(right) - left // SIDE
        out += (bottom - top) * length
    return 0


@compiled
def _edges(image: np.ndarray, box: np.ndarray) -> tuple[int, int, int, int]:
    """Return a box's top, left, bottom and right, clipped to its image."""
    top, left = box[0], box[1]
    return top, left, top + min(box[2], image[1] - top), left + min(box[3], image[2] - left)


@compiled
def _tiles(pixels: int) -> int:
    return (pixels + SIDE - 1) // SIDE


@compiled
def _number(address: int, place: int) -> int:
    pair = carray(pointer(address + 2 * place), 2, np.uint8)
    return np.int64(pair[0]) + 256 * np.int64(pair[1])  # type: ignore[return-value]


@compiled
def _bytes_of(address: int, first: int, last: int) -> int:
    total = 0
    for tile in range(first, last):
        total += _number(address, 2 + tile)
    return total
