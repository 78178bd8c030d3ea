"""The built-in crops. Each takes a whole batch, and gives every sample parameters of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, TypeGuard

import numpy as np
from annotated_types import Ge, Gt, Le, Len
from PIL import Image

from stoker.core import buffers
from stoker.images.compiled.one_pass import (
    CENTRED,
    PADDED,
    RESIZED,
    ImagePointers,
    crop_rule,
    drawn_windows,
    make_batch,
    windows_of,
)
from stoker.images.device import ModelInputs
from stoker.images.pixels import Pixels

SMALL = 64  # Images with sides up to this are cropped and loaded as CIFAR's are.
Size = Annotated[int, Ge(1)]
Chance = Annotated[float, Ge(0), Le(1)]
Range = Annotated[Sequence[Annotated[float, Gt(0)]], Len(2, 2)]
Images = np.ndarray | list[np.ndarray]


@dataclass(frozen=True)
class Crop:
    """Cuts a box from each image, resizes it to `size`, and mirrors it with the chance `flip`."""

    size: Size
    flip: Chance = 0.0
    suits_threads: ClassVar[bool] = True

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A (top, left, height, width) for each (height, width)."""
        raise NotImplementedError

    def draw(self, shapes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's box, and whether it is mirrored."""
        boxes, count = self.boxes(shapes, rng), len(shapes)
        return boxes, rng.random(count) < self.flip if self.flip else np.zeros(count, bool)

    def windows(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What the compiled code is to do with each image."""
        return windows_of(*self.draw(shapes, rng))

    def windows_of_step(self, shapes: np.ndarray, seed: int) -> np.ndarray:
        """The `windows` of the batch that has this seed."""
        return self.windows(shapes, np.random.default_rng(seed))

    def __call__(self, pixels: Pixels, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.apply(pixels.take(rows), rng)

    def apply(self, images: Images, rng: np.random.Generator) -> np.ndarray:
        """HWC images in, NHWC out."""
        located = ImagePointers.of(images)
        batch = make_batch(located, (self.size, self.size), self.windows(located.shapes, rng))
        return batch.transpose(0, 2, 3, 1)


def takes_one_pass(transform: object) -> TypeGuard[Crop]:
    """Whether a transform's `windows` say all that it does."""
    kind = type(transform)
    return issubclass(kind, Crop) and kind.apply is Crop.apply and kind.__call__ is Crop.__call__


@dataclass(frozen=True)
class _DrawnCrop(Crop):
    """`compiled/draws.py` draws these, as NumPy would take longer than to crop a small batch."""

    @cached_property
    def rule(self) -> np.ndarray:
        raise NotImplementedError

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self._drawn(shapes, rng)[:, :4]

    def windows_of_step(self, shapes: np.ndarray, seed: int) -> np.ndarray:
        if type(self).__base__ is _DrawnCrop:  # A subclass of the user's may have other boxes.
            return drawn_windows(self.rule, shapes, seed)
        return super().windows_of_step(shapes, seed)

    def _drawn(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return drawn_windows(self.rule, shapes, int(rng.integers(2**63)))


@dataclass(frozen=True)
class CenterCrop(_DrawnCrop):
    """The central square that spans `share` of the shorter side: a resize and a centre crop."""

    share: Annotated[float, Gt(0), Le(1)] = 1.0

    @cached_property
    def rule(self) -> np.ndarray:
        return crop_rule(CENTRED, self.flip, self.share)


@dataclass(frozen=True)
class Resize(Crop):
    """All of the image, squeezed into the square: for scoring masks and boxes."""

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.hstack([np.zeros_like(shapes), shapes])


@dataclass(frozen=True)
class ModelCrop(Crop):
    """The resize and centre crop of a pretrained model's own preprocessing, at `size`.

    A `share` takes the place of the model's. Other networks get a `CenterCrop` of `default_share`.
    """

    share: Annotated[float, Gt(0), Le(1)] | None = None
    default_share: Annotated[float, Gt(0), Le(1)] = 1.0
    inputs: ModelInputs = field(default_factory=ModelInputs)  # `for_model` sets this.

    def for_model(self, inputs: ModelInputs) -> Crop:
        if inputs.crop_share is None:
            return CenterCrop(self.size, self.flip, self.share or self.default_share)
        return replace(self, share=self.share or inputs.crop_share, inputs=inputs)

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        resized, corners = self._layout(shapes)
        return np.hstack([corners, np.full_like(shapes, self.size)]) * np.tile(shapes / resized, 2)

    def apply(self, images: Images, rng: np.random.Generator) -> np.ndarray:
        """Only the part that the crop keeps is resized, which gives the same pixels."""
        shapes = np.array([image.shape[:2] for image in images])
        resample = Image.Resampling[self.inputs.interpolation.upper()]
        batch = buffers.empty((len(images), self.size, self.size, 3), np.uint8)
        batch[:] = 0
        for image, resized, corner, out in zip(images, *self._layout(shapes), batch, strict=True):
            start, stop = corner.clip(0), np.minimum(corner + self.size, resized)
            (top, left), (bottom, right) = np.array([start, stop]) * image.shape[:2] / resized
            (y, x), (height, width) = start - corner, stop - start
            out[y : y + height, x : x + width] = Image.fromarray(image).resize(
                (width, height), resample, (left, top, right, bottom)
            )
        flips = self.draw(shapes, rng)[1]
        batch[flips] = batch[flips, :, ::-1]
        return batch

    def _layout(self, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each image's shape once resized, and the crop's corner in that: negative for padding."""
        side = int(self.size / (self.share or self.default_share) + 1e-6)
        shorter = shapes if self.inputs.squash else shapes.min(axis=1, keepdims=True)
        resized = side * shapes // shorter
        spare = (resized - self.size) / 2
        is_cut = (spare < 0) | self.inputs.rounds_down
        return resized, np.where(is_cut, np.trunc(spare), np.rint(spare)).astype(int)


def for_model(transform: Any, inputs: ModelInputs) -> Any:
    """The transform, settled for this model if it is one that follows the model."""
    return transform.for_model(inputs) if isinstance(transform, ModelCrop) else transform


@dataclass(frozen=True)
class PadCrop(_DrawnCrop):
    """Shifts the central square by up to `padding` pixels each way, and fills with black."""

    padding: Annotated[int, Ge(0)] = 4

    @cached_property
    def rule(self) -> np.ndarray:
        return crop_rule(PADDED, self.flip, self.padding)

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In the pixels of the resized square."""
        return np.hstack([self._drawn(shapes, rng)[:, 5:], np.full((len(shapes), 2), self.size)])

    def windows(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        boxes, flips = self.draw(shapes, rng)
        return windows_of(drawn_windows(self.rule, shapes, 0)[:, :4], flips, boxes[:, :2])


@dataclass(frozen=True)
class RandomResizedCrop(_DrawnCrop):
    """A box of random area and aspect ratio, distributed as torchvision's is."""

    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)

    @cached_property
    def rule(self) -> np.ndarray:
        return crop_rule(RESIZED, self.flip, *sorted(self.scale), *sorted(self.ratio))


def crop_for_size(size: Size, flip: Chance = 0.5) -> Crop:
    """The usual training crop: a pad-crop for small images, and otherwise a random resized crop."""
    return PadCrop(size, flip) if size <= SMALL else RandomResizedCrop(size, flip)
