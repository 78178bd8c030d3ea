"""A mask that is given as polygons and run-length encodings, which pycocotools rasterises."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from stoker.core.hashing import hash_of

# The outline of one object: either its polygons, each an array of x and y of shape (N, 2), or
# COCO's compressed run-length encoding (RLE).
Outline = list[np.ndarray] | dict[str, Any]


@dataclass(frozen=True)
class Shapes:
    """The outlines on one image. Pixels outside all outlines are the background, class 0."""

    # What to call the mask in a message.
    name: str
    # The class number and the outline of each object. Later objects cover earlier objects.
    objects: list[tuple[int, Outline]]
    # The width and height that the annotation states, if it states any.
    size: tuple[float, float] | None = None

    def rasterised(self, height: int, width: int, grid: tuple[float, float]) -> np.ndarray:
        """Return uint8 class numbers. The polygons' coordinates refer to the size `grid`."""
        mask, sides = np.zeros((height, width), np.uint8), np.array([width, height])
        for number, outline in self.objects:
            if isinstance(outline, dict):
                mask[resized(coco_mask.decode(outline), height, width) > 0] = number
            else:
                _fill(mask, [polygon * (sides / grid) for polygon in outline], number)
        return mask

    def digest(self) -> bytes:
        """Return a content hash."""
        parts: list[object] = [self.size]
        for number, outline in self.objects:
            parts += [number, outline] if isinstance(outline, dict) else [number, *outline]
        return hash_of(*parts).encode()


def resized(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a uint8 mask by nearest neighbour."""
    if mask.shape == (height, width):
        return mask
    return np.asarray(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))


def _fill(mask: np.ndarray, polygons: list[np.ndarray], number: int) -> None:
    """Paint polygons. Only their bounding box is rasterised, so that a small object is cheap."""
    points, sides = np.concatenate(polygons), mask.shape[::-1]
    left, top = np.floor(points.min(axis=0)).clip(0, sides).astype(int).tolist()
    right, bottom = np.ceil(points.max(axis=0) + 1).clip(0, sides).astype(int).tolist()
    if right > left and bottom > top:
        shifted = [np.subtract(polygon, (left, top)).ravel().tolist() for polygon in polygons]
        encoded = coco_mask.merge(coco_mask.frPyObjects(shifted, bottom - top, right - left))
        mask[top:bottom, left:right][coco_mask.decode(encoded) > 0] = number
