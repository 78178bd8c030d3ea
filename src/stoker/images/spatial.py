"""The base class of masks and boxes, which are transformed together with their image."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from stoker.cache.cache import Cache
from stoker.core.errors import UserError
from stoker.images.compiled.calls import Drawn
from stoker.images.libraries import Library, Regions, stacked
from stoker.images.pixels import Pixels
from stoker.samples.field import Batched, Field, ImageField, StoredValues

# Whether values refer to an image as a viewer shows it, or as its file stores it. The two differ
# for a photo that has an EXIF orientation.
Grid = Literal["upright", "stored"]


class Spatial(Field):
    """A field whose values are given in the pixels of the sample's image."""

    grid: Grid = "upright"
    is_boxes = False

    draws, follows_image = False, True
    # The height, width and EXIF orientation of each image's file, or zeros if it is unreadable.
    frames: np.ndarray
    # The number of pixels that each sample has in a batch.
    batch_pixels: int

    def bind_to_image(self, image: ImageField, cache: Cache) -> Self:
        placed = copy.copy(self)
        placed.frames, placed.batch_pixels = image.frames(cache), image.views * image.area
        placed.check([image.name(image.source_rows(row)) or "" for row in range(len(self))])
        return placed

    def for_checkpoint(self) -> dict[str, Any]:
        return {"grid": self.grid}

    def read_like(self, known: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        changed.grid = known.get("grid", self.grid)
        return changed

    def check(self, images: list[str]) -> None:
        """Raise a `UserError` if a value does not fit its image. `images` are the images' names."""
        raise NotImplementedError

    def apply_geometry(self, values: StoredValues, drawn: Drawn) -> Batched:
        """Make a batch by applying the images' geometric instructions to these values."""
        raise NotImplementedError

    def add_to(self, regions: Regions, value: np.ndarray, shape: tuple[int, ...]) -> Any:
        """Add a value to the `regions` that a library will transform with an image of this shape.

        Returns:
            A function that extracts the transformed value from the library's result.
        """
        raise NotImplementedError

    def collate(self, transformed: list[Any]) -> Batched:
        """Make a batch of the values that the functions from `add_to` have extracted."""
        raise NotImplementedError

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batched:
        raise UserError(
            f"{type(self).__name__} follows the crop of an Image field, but this loader makes its "
            "images separately. Pass loader=auto."
        )

    def digests(self) -> None:
        """Return None, because two samples of one image are duplicates whatever their masks."""

    def target_digests(self) -> np.ndarray | None:
        return super().digests()


def one_by_one(
    library: Library, pixels: Pixels, rows: np.ndarray, followers: Sequence[Any], seed: int
) -> tuple[np.ndarray, list[Batched]]:
    """Transform images one at a time in Python.

    Return them as NHWC, and the other fields' batches.
    """
    seeds = np.random.default_rng(seed).integers(2**62, size=len(rows)).tolist()
    results, found = [], []
    for place, row in enumerate(rows):
        image, regions = pixels[row], Regions()
        finders = [each.field.add_to(regions, each[place], image.shape) for each in followers]
        result, regions = library.apply(image, regions if followers else None, seeds[place])
        results.append(result)
        found.append([find(regions) for find in finders])
    columns = zip(followers, zip(*found, strict=True), strict=True)
    images = stacked(results, pixels, rows, library.gives_floats)
    return images, [each.field.collate([*column]) for each, column in columns]
