"""The built-in crops. Every sample of a batch gets its own random parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from annotated_types import Ge, Gt, Le, Len

from stoker.images.compiled.calls import ImagePointers
from stoker.images.compiled.instructions import Draw, Filter, Op, Padding, Style
from stoker.images.device import ModelInputs
from stoker.images.rules import Amount, Rule, program_of, sequence, turn

# Images with sides up to this are cropped and loaded as CIFAR's are.
SMALL = 64
Side = Annotated[int, Ge(1)]
# The side of a square, or a height and a width.
Size = Side | Annotated[Sequence[Side], Len(2, 2)]
Chance = Annotated[float, Ge(0), Le(1)]
Range = Annotated[Sequence[Annotated[float, Gt(0)]], Len(2, 2)]
_MODEL_FILTERS = {
    "bilinear": Filter.ANTIALIASED_LINEAR,
    "bicubic": Filter.ANTIALIASED_CUBIC,
    "lanczos": Filter.LANCZOS,
    "nearest": Filter.NEAREST,
}


def sides_of(size: Size) -> tuple[int, int]:
    """Convert a size to a height and a width.

    Args:
        size: The side of a square, or a height and a width.

    Returns:
        The height and the width.

    Example:
        >>> sides_of(224)
        (224, 224)
    """
    return (size, size) if isinstance(size, int | np.integer) else (size[0], size[1])


@dataclass(frozen=True)
class Crop:
    """The base class of crops, which cut a box from an image, resize it and flip it at random.

    To add a crop, subclass this class and define `boxes`. Masks and bounding boxes are cropped with
    their image.

    Args:
        size: The side of the result, or its height and width.
        flip: The probability of flipping an image horizontally.
        interpolation: "bilinear" or "bicubic".

    Example:
        >>> class TopHalf(Crop):
        ...     def boxes(self, shapes, rng):
        ...         return np.array([(0, 0, height // 2, width) for height, width in shapes])
    """

    size: Size
    flip: Chance = 0.0
    interpolation: Literal["bilinear", "bicubic"] = field(default="bilinear", kw_only=True)

    suits_threads: ClassVar[bool] = True
    gives_floats: ClassVar[bool] = False

    def boxes(self, shapes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Choose the box to crop from each image of a batch.

        Args:
            shapes: The height and width of each image, as an array of shape (N, 2).
            rng: The generator for any random choices.

        Returns:
            The top, left, height and width of each box in pixels, as an array of shape (N, 4).
        """
        program = program_of(self._crop_rule())
        first = program.draw(ImagePointers.of_shapes(shapes), int(rng.integers(2**63))).steps[:, 0]
        boxes = np.column_stack([first[name] for name in ("top", "left", "rows", "columns")])
        return np.where(first["op"][:, None] == Op.RESIZE, boxes, np.hstack([0 * shapes, shapes]))

    @property
    def has_own_boxes(self) -> bool:
        """True if a subclass computes the boxes in Python."""
        return type(self).boxes is not Crop.boxes

    def rule(self, has_boxes: bool = False) -> Rule:
        """Return the augmentation rule for this crop and its flip."""
        crop = self._resizing(Draw.GIVEN_BOX) if self.has_own_boxes else self._crop_rule()
        return sequence(crop, turn(mirrors=True).maybe(self.flip))

    def _crop_rule(self) -> Rule:
        raise NotImplementedError(f"{type(self).__name__} needs a method `boxes`.")

    def _resizing(self, draw: Draw, *amounts: Amount) -> Rule:
        height, width = sides_of(self.size)
        if self.interpolation == "bicubic":
            return Rule(draw, *amounts, height=height, width=width, kind=Filter.ANTIALIASED_CUBIC)
        return Rule(
            draw, *amounts, height=height, width=width, kind=Filter.MIXED_LINEAR, is_precise=True
        )


@dataclass(frozen=True)
class CenterCrop(Crop):
    """Resizes the largest central box that has the shape of `size`.

    Args:
        share: The fraction of that box's sides to keep. 0.875 is like a resize to 256 and then a
            crop to 224.

    Example:
        >>> CenterCrop(224, share=0.875)
    """

    share: Annotated[float, Gt(0), Le(1)] = 1.0

    def _crop_rule(self) -> Rule:
        return self._resizing(Draw.CENTRAL_BOX, self.share)


@dataclass(frozen=True)
class Resize(Crop):
    """Resizes the whole image to `size`, without keeping its aspect ratio.

    Nothing is cut off, so every mask pixel and every box is scored.

    Example:
        >>> Resize([384, 512])
    """

    def _crop_rule(self) -> Rule:
        return self._resizing(Draw.RESIZE)


@dataclass(frozen=True)
class ModelCrop(Crop):
    """Resizes and crops as a pretrained model's own preprocessing does, but to `size`.

    Args:
        share: The fraction of the shorter side to keep. None uses the model's own fraction.
        default_share: The fraction to keep if the model has no pretrained preprocessing.
        inputs: The model's preprocessing. `for_model` sets this.

    Example:
        >>> Augment(train=RandomResizedCrop(224), val=ModelCrop(224, default_share=0.875))
    """

    share: Annotated[float, Gt(0), Le(1)] | None = None
    default_share: Annotated[float, Gt(0), Le(1)] = 1.0
    inputs: ModelInputs = field(default_factory=ModelInputs)

    def for_model(self, inputs: ModelInputs) -> Crop:
        """Return the crop for a model that expects these inputs."""
        if inputs.crop_share is None:
            return CenterCrop(
                self.size,
                self.flip,
                self.share or self.default_share,
                interpolation=self.interpolation,
            )
        return replace(self, share=self.share or inputs.crop_share, inputs=inputs)

    def _crop_rule(self) -> Rule:
        (height, width), inputs = sides_of(self.size), self.inputs
        rows, columns = (
            int(side / (self.share or self.default_share) + 1e-6) for side in (height, width)
        )
        style, kind = (
            Style.USUAL if inputs.squash else Style.COVER,
            _MODEL_FILTERS[inputs.interpolation],
        )
        resize = Rule(
            Draw.RESIZE, height=rows, width=columns, style=style, kind=kind, is_precise=True
        )
        style = Style.ROUNDS_DOWN if inputs.rounds_down else Style.USUAL
        return sequence(
            resize,
            Rule(
                Draw.CENTER_CROP, height=height, width=width, style=style, padding=Padding.CENTRED
            ),
        )


@dataclass(frozen=True)
class PadCrop(Crop):
    """Shifts the central crop at random, and fills the uncovered border with black.

    Args:
        padding: The largest shift in each direction, in pixels.

    Example:
        >>> PadCrop(32, flip=0.5, padding=4)
    """

    padding: Annotated[int, Ge(0)] = 4

    def _crop_rule(self) -> Rule:
        height, width = sides_of(self.size)
        shift = Rule(Draw.RANDOM_CROP, self.padding, self.padding, height=height, width=width)
        return sequence(self._resizing(Draw.CENTRAL_BOX, 1), shift)


@dataclass(frozen=True)
class RandomResizedCrop(Crop):
    """Resizes a box of random area and aspect ratio, with the same distribution as torchvision.

    Args:
        scale: The range of the box's area, as a fraction of the image's area.
        ratio: The range of the box's aspect ratio, as a multiple of the result's aspect ratio.

    Example:
        >>> RandomResizedCrop(224, flip=0.5, scale=(0.35, 1.0))
    """

    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)

    def _crop_rule(self) -> Rule:
        height, width = sides_of(self.size)
        ratios = [ratio * width / height for ratio in sorted(self.ratio)]
        return self._resizing(Draw.RESIZED_CROP, sorted(self.scale), ratios)


def crop_for_size(size: Size, flip: Chance = 0.5) -> Crop:
    """Return the usual training crop for a size.

    Args:
        size: The side of the result, or its height and width.
        flip: The probability of flipping an image horizontally.

    Returns:
        A `PadCrop` for sides of up to 64 pixels, and otherwise a `RandomResizedCrop`.

    Example:
        >>> crop_for_size(32)
    """
    return PadCrop(size, flip) if max(sides_of(size)) <= SMALL else RandomResizedCrop(size, flip)
