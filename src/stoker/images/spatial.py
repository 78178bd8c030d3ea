"""The base of masks and boxes, and the geometry by which they follow their image."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from stoker.cache.cache import Cache
from stoker.core.errors import UserError
from stoker.images.augment import Transform
from stoker.images.crops import ModelCrop
from stoker.images.geometry import Geometry
from stoker.images.libraries import Library, Regions, stacked
from stoker.images.pixels import Pixels
from stoker.samples.field import Batched, Field, ImageField, StoredValues

# Whether values refer to an image as a viewer shows it, or as its file stores it. The two differ
# for a photo that has an EXIF orientation.
Grid = Literal["upright", "stored"]


class Spatial(Field):
    """A field whose values are given in the pixels of the sample's image."""

    grid: Grid = "upright"

    draws, follows_image = False, True
    # The height, width and EXIF orientation of each image's file, or zeros if it is unreadable.
    frames: np.ndarray
    batch_pixels: int  # Of each sample in a batch.

    def bind_to_image(self, image: ImageField, cache: Cache) -> Self:
        placed = copy.copy(self)
        placed.frames, placed.batch_pixels = image.frames(cache), image.views * image.size**2
        placed.check([image.name(image.source_rows(row)) or "" for row in range(len(self))])
        return placed

    def for_checkpoint(self) -> dict[str, Any]:
        return {"grid": self.grid}

    def read_like(self, known: Mapping[str, Any]) -> Self:
        changed = copy.copy(self)
        changed.grid = known.get("grid", self.grid)
        return changed

    def check(self, images: list[str]) -> None:
        """Refuse values that do not fit the images of these names."""
        raise NotImplementedError

    def apply_geometry(self, values: StoredValues, geometry: Geometry) -> Batched:
        """Make a batch, after a built-in crop."""
        raise NotImplementedError

    def add_to(self, regions: Regions, value: np.ndarray, shape: tuple[int, ...]) -> Any:
        """Enter a value among what a library is to transform with an image of this shape.

        This returns a function that finds the value in the library's result.
        """
        raise NotImplementedError

    def collate(self, transformed: list[Any]) -> Batched:
        """Make a batch of what those functions have found."""
        raise NotImplementedError

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batched:
        raise UserError(
            f"{type(self).__name__} follows the crop of an Image field, and this loader makes its "
            "images apart. Pass loader=auto."
        )

    def digests(self) -> None:
        """Two samples of one image are the same, whatever is drawn on them."""

    def target_digests(self) -> np.ndarray | None:
        return super().digests()


def transformed(
    transform: Transform,
    pixels: Pixels,
    rows: np.ndarray,
    followers: Sequence[Any],
    rng: np.random.Generator,
) -> tuple[np.ndarray, list[Batched]]:
    """NHWC images from a transform that is not compiled, and the batch of each follower."""
    if not followers:
        return transform(pixels, rows, rng), []
    if type(transform) is ModelCrop:
        images = pixels.take(rows)
        shapes = np.array([image.shape[:2] for image in images])
        boxes, flips = transform.draw(shapes, copy.deepcopy(rng))
        geometry = Geometry.of_boxes(boxes, flips, shapes, transform.size)
        return transform.apply(images, rng), [
            own.field.apply_geometry(own, geometry) for own in followers
        ]
    if not isinstance(transform, Library):
        raise UserError(
            f"{type(transform).__name__} does not tell how it moves pixels, so masks and boxes "
            "cannot follow. Use a Crop that defines only `boxes`, albumentations or torchvision."
        )
    apply, results, found = transform.seeded(rng), [], []
    for place, row in enumerate(rows):
        image, regions = pixels[row], Regions()
        finders = [own.field.add_to(regions, own[place], image.shape) for own in followers]
        result, regions = apply(image, regions)
        results.append(result)
        found.append([find(regions) for find in finders])
    batch, columns = stacked(results, pixels, rows), zip(*found, strict=True)
    return batch, [
        own.field.collate([*column]) for own, column in zip(followers, columns, strict=True)
    ]
