"""The JPEG cache, from which a batch decodes only the tiles under its crops.

Every image is encoded with the same tables, and with a restart marker after each tile of 16 x 16
pixels. That makes the tiles independent. So the tiles under a batch's crops can be joined into one
JPEG, called a *sheet*, and decoded by a single call that releases the GIL.

A stored image starts with an index of little-endian 16-bit numbers: its height, its width and each
tile's length. The tiles' bytes follow, with no header and no markers.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg

from stoker.core.parallel import limit_opencv_threads
from stoker.images.compiled.calls import ImagePointers, scratch
from stoker.images.compiled.machine_code import kernel

# With 4:2:0 chroma subsampling. Checkpoints with store_format=jpeg rely on these settings.
QUALITY = 90
MAX_SIDE = 65_500
_SIDE = 16
_ACROSS = 64  # The number of tiles in a row of a sheet.
_SHEET_TILES = _ACROSS * (MAX_SIDE // _SIDE)
_END_OF_IMAGE = 0xD9


class Damaged(Exception):
    """Raised if an image's stored bytes are corrupt. The argument is its position in the batch."""


def tiled(image: np.ndarray) -> np.ndarray:
    """Encode an HWC `uint8` RGB image in the stored format."""
    body = _encoded(image)[len(header()) : -2]
    marks = np.flatnonzero(body == 0xFF)
    # A 0xFF that belongs to the data, and is not a marker, is followed by a zero.
    marks = marks[body[marks + 1] != 0]
    lengths = np.diff(marks, prepend=-2, append=len(body)) - 2
    index = np.concatenate([image.shape[:2], lengths]).astype("<u2").view(np.uint8)
    return np.concatenate([index, np.delete(body, np.concatenate([marks, marks + 1]))])


@cache
def header() -> bytes:
    """Return the JPEG header, which is the same for every image apart from the size."""
    data = _encoded(np.zeros((1, 1, 3), np.uint8)).tobytes()
    return data[: data.index(b"\xff\xda") + 14]


@dataclass(frozen=True)
class Tiled:
    """Pointers to stored images whose tile indexes have been validated."""

    images: ImagePointers

    @classmethod
    def among(cls, stored: ImagePointers) -> "Tiled":
        """Validate stored images. In `stored`, each image's height is its length in bytes."""
        table = stored.table.copy()
        if answer := kernel().measure_tiled(len(table), table.ctypes.data):
            raise Damaged(-1 - answer)
        return cls(ImagePointers(table, stored.owner))

    def whole(self, place: int) -> np.ndarray:
        """Decode one whole image, with the same result as an ordinary JPEG decoder."""
        one = Tiled(ImagePointers(self.images.table[place : place + 1].copy(), self.images.owner))
        boxes = np.array([[0, 0, *one.images.shapes[0]]], np.int64)
        tiles, nbytes, _ = one.count(boxes)
        height, width = one.images.shapes[0].tolist()
        try:
            return simplejpeg.decode_jpeg(one.joined(boxes, 0, tiles, nbytes, height, width))
        except ValueError:
            raise Damaged(place) from None

    def decode_tiles(self, boxes: np.ndarray) -> ImagePointers:
        """Decode each box (top, left, height, width) into this thread's scratch memory.

        The pixels are valid until the thread's next call. Chroma is upsampled by repetition,
        because smoothing would read the neighbouring tile.
        """
        tiles, nbytes, pixels = self.count(boxes)
        sheet = scratch("sheet", (tiles + _ACROSS) * _SIDE**2 * 3)
        for start in range(0, tiles, _SHEET_TILES):
            stop = min(start + _SHEET_TILES, tiles)
            height = -((start - stop) // _ACROSS) * _SIDE
            data = self.joined(boxes, start, stop, nbytes, height, _ACROSS * _SIDE)
            try:
                part = sheet[start * _SIDE**2 * 3 :][: height * _ACROSS * _SIDE * 3]
                simplejpeg.decode_jpeg(data, fastupsample=True, buffer=part)
            except ValueError:
                for place in range(len(boxes)):
                    self.whole(place)  # This finds the image that is damaged.
                raise
        table, cut_out = self.images.table.copy(), scratch("boxes", 3 * pixels)
        table_at, boxes_at, sheet_at = table.ctypes.data, boxes.ctypes.data, sheet.ctypes.data
        kernel().cut_boxes(len(table), table_at, boxes_at, sheet_at, _ACROSS, cut_out.ctypes.data)
        return ImagePointers(table, cut_out)

    def count(self, boxes: np.ndarray) -> list[int]:
        """Return the number of tiles under the boxes, their bytes, and the boxes' pixels."""
        totals = np.empty(3, np.int64)
        kernel().count_tiles(*self._arguments(boxes), totals.ctypes.data)
        return totals.tolist()

    def joined(
        self, boxes: np.ndarray, start: int, stop: int, nbytes: int, height: int, width: int
    ) -> memoryview:
        """Join the boxes' tiles from `start` to `stop` into a JPEG, padded with blank tiles."""
        size_at = header().index(b"\xff\xc0") + 5
        size = height.to_bytes(2) + width.to_bytes(2)
        head = header()[:size_at] + size + header()[size_at + 4 :]
        places = range(stop - start, -(-height // _SIDE) * -(-width // _SIDE))
        tail = b"".join([_blank_tiles()[place % 8] for place in places])
        array = scratch("jpeg", len(head) + nbytes + 2 * (stop - start) + len(tail))
        address, data = array.ctypes.data, array.data
        end = kernel().join_tiles(*self._arguments(boxes), start, stop, address + len(head))
        end += len(tail) - address
        data[: len(head)], data[end - len(tail) : end] = head, tail
        data[end - 1] = _END_OF_IMAGE  # This replaces the last restart marker.
        return data[:end]

    def _arguments(self, boxes: np.ndarray) -> tuple[int, int, int]:
        table = self.images.table
        assert boxes.shape == (len(table), 4) and boxes.dtype == np.int64
        return len(table), table.ctypes.data, boxes.ctypes.data


@cache
def _blank_tiles() -> list[bytes]:
    """Return eight copies of a black tile, each followed by a different restart marker."""
    tile = tiled(np.zeros((1, 1, 3), np.uint8))[6:].tobytes()
    return [tile + bytes([0xFF, 0xD0 + number]) for number in range(8)]


def _encoded(image: np.ndarray) -> np.ndarray:
    # OpenCV's is the only available encoder that writes restart markers and releases the GIL.
    import cv2

    limit_opencv_threads()
    options = [cv2.IMWRITE_JPEG_QUALITY, QUALITY, cv2.IMWRITE_JPEG_RST_INTERVAL, 1]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420]
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)[1]
