"""A generated stand-in for CIFAR: ten shapes, which colour, place and size do not give away."""

import cv2
import numpy as np

from stoker.hashing import hash_of
from stoker.images.sources import Arrays
from stoker.readers.images.listing import Found, Listing

COUNTS = {"train": 5000, "test": 1000}


def _polygon(corners: int, inner: float | None = None) -> np.ndarray:
    """A regular polygon, or with `inner`, a star whose dents lie at that radius."""
    radii = np.ones(corners) if inner is None else np.tile([1, inner], corners)
    return radii * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))


_BAR = np.array([-1 - 0.18j, 1 - 0.18j, 1 + 0.18j, -1 + 0.18j])
# Each shape is the polygons that are filled, then those that are cut out, as complex points.
_SHAPES: dict[str, tuple[list[np.ndarray], list[np.ndarray]]] = {
    "bar": ([_BAR], []),
    "crescent": ([_polygon(24)], [0.8 * _polygon(24) + 0.5]),
    "cross": ([_BAR, _BAR * 1j], []),
    "disc": ([_polygon(24)], []),
    "dots": ([0.4 * _polygon(12) - 0.65, 0.4 * _polygon(12) + 0.65], []),
    "frame": ([_polygon(4)], [0.6 * _polygon(4)]),
    "ring": ([_polygon(24)], [0.6 * _polygon(24)]),
    "square": ([_polygon(4)], []),
    "star": ([_polygon(5, 0.45)], []),
    "triangle": ([_polygon(3)], []),
}


def generate_sample(note: str) -> Found:
    """Generated pictures of shapes, which stand in for data that cannot be had."""
    rng = np.random.default_rng(0)
    splits = {}
    for split, count in COUNTS.items():
        labels = [*_SHAPES] * (count // len(_SHAPES))
        pixels = np.stack([_draw(label, rng) for label in labels])
        where = f"the generated sample ({split})"
        splits[split] = Listing(where, Arrays(pixels, where, hash_of(pixels.tobytes())), labels)
    return Found("generated_shapes", splits, sample_note=note)


def _draw(shape: str, rng: np.random.Generator) -> np.ndarray:
    turn = rng.uniform(8, 13) * np.exp(1j * rng.uniform(0, 2 * np.pi))
    centre = complex(*rng.uniform(12, 20, 2))
    mask = np.zeros((32, 32), np.uint8)
    for polygons, value in zip(_SHAPES[shape], (255, 0), strict=True):
        for polygon in polygons:
            points = (polygon * turn + centre).view(float).reshape(-1, 2)
            cv2.fillPoly(mask, [np.int32(points * 16)], value, cv2.LINE_AA, shift=4)  # type: ignore
    ground = rng.uniform(0, 255, 3)
    ink = (ground + rng.uniform(70, 185, 3)) % 255
    image = ground + (ink - ground) * (mask[..., None] / 255) + rng.normal(0, 15, (32, 32, 3))
    return image.clip(0, 255).astype(np.uint8)
