"""Run crops on plain arrays, with no field and no loader around them."""

from dataclasses import dataclass

import numpy as np

from stoker.images.augment import draw_for
from stoker.images.compiled.calls import ImagePointers, Output
from stoker.images.crops import Crop
from stoker.images.rules import program_of


@dataclass(frozen=True)
class Given(Crop):
    """Cuts these boxes, one for each image."""

    given: object = None

    def boxes(self, shapes, rng):
        return np.array(self.given)


def drawn(crop, images, seed=0):
    pointers = images if isinstance(images, ImagePointers) else ImagePointers.of(images)
    return draw_for(program_of(crop.rule()), crop, pointers, seed)


def cropped(crop, images, seed=0):
    return drawn(crop, images, seed).batch(Output())


def drawn_for_shape(crop, shape, count, seed=0):
    return drawn(crop, ImagePointers.of_shapes(np.tile(shape, (count, 1))), seed)


def boxes_and_flips(instructions):
    """Return the box of its image that each result shows, and whether the result is mirrored."""
    boxes, flips = [], []
    for steps, (height, width) in zip(instructions.steps, instructions.sizes, strict=True):
        matrix = np.eye(3)
        for step in steps[: (steps["op"] == 0).argmax()]:
            matrix = matrix @ step["matrix"]
        (left, right), (top, bottom), _ = (matrix @ [[0, width], [0, height], [1, 1]]).round()
        boxes.append([top, min(left, right), bottom - top, abs(right - left)])
        flips.append(right < left)
    return np.array(boxes, int), np.array(flips)
