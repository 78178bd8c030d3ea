"""Lists of transforms from torchvision and albumentations, as the `augment=` of an image field.

If every step of a list is compiled, the kernel makes a whole batch at once. Otherwise the list runs
image by image, and its compiled steps still run on the kernel.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.core.errors import UserError
from stoker.core.parallel import stage
from stoker.images import albumentations_rules, torchvision_rules
from stoker.images.compile import ARRAY_RGB, PIL_RGB, CompiledTransform, name_of
from stoker.images.compiled.instructions import IGNORE
from stoker.images.device import ModelInputs
from stoker.images.pixels import Pixels
from stoker.images.rules import Form, Rule

_TO_UNIT_FLOATS = {"ToTensor", "MaybeToTensor", "ToDtype", "ToFloat", "ConvertImageDtype"}
_CONVERSIONS = torchvision_rules.CONVERSIONS | albumentations_rules.CONVERSIONS
# This is added to mask values, so that a library's fill value can be told from a class.
_LIFT = 256
# A box is dropped if a crop leaves less than this fraction of its area.
LEAST_VISIBLE = 0.25


@dataclass
class Regions:
    """The masks and boxes of one image, in pixels. Keys identify the boxes that survive a crop."""

    masks: list[np.ndarray] = field(default_factory=list)
    boxes: dict[int, Any] = field(default_factory=dict)


class Library:
    """The base of `Torchvision` and `Albumentations`."""

    compiled: CompiledTransform
    takes: Form
    # True if a step follows the normalisation, so that the loader has to normalise.
    gives_floats = False

    @property
    def suits_threads(self) -> bool:
        raise NotImplementedError

    def rule(self, has_boxes: bool = False) -> Rule | None:
        """Return the augmentation rule for the whole list, or None if a step runs in Python."""
        whole = self.compiled.whole(self.takes, has_boxes)
        if whole and whole.gives.is_float and not self.gives_floats:
            raise _gives_floats("float32")
        return whole and whole.rule

    def python_steps(self, has_boxes: bool = False) -> list[str]:
        """Return the name of each step that stays in Python, with the reason."""
        return self.compiled.python_steps(self.takes, has_boxes)

    def apply(self, image: np.ndarray, regions: Regions | None, seed: int) -> tuple[Any, Any]:
        """Transform one image, and the masks and boxes on it."""
        raise NotImplementedError


class Albumentations(Library):
    """A list of albumentations transforms, for `Augment`. The list runs on worker threads.

    The last step must return `uint8` images of a fixed size, because Stoker normalises them.

    Args:
        transforms: The transforms, in the order in which they are applied.
        p: The probability of applying the whole list.

    Example:
        >>> Albumentations([A.RandomResizedCrop((224, 224)), A.HorizontalFlip()])
    """

    takes, suits_threads = ARRAY_RGB, True

    def __init__(self, transforms: Sequence[Any], p: float = 1.0) -> None:
        import albumentations

        self.transforms = list(transforms)
        self.compiled = CompiledTransform(albumentations.Compose(self.transforms, p=p))

    @cached_property
    def _with_boxes(self) -> CompiledTransform:
        import albumentations

        rules = {"label_fields": ["keys"], "min_visibility": LEAST_VISIBLE, "clip": True}
        boxes, steps = (
            albumentations.BboxParams("pascal_voc", **rules),
            copy.deepcopy(self.transforms),
        )
        return CompiledTransform(albumentations.Compose(steps, boxes, p=self.compiled.transform.p))

    def apply(self, image: np.ndarray, regions: Regions | None, seed: int) -> tuple[Any, Any]:
        # The copy is for transforms that work in place, since the cache is read-only.
        given: dict[str, Any] = {"image": image.copy()}
        if regions and regions.masks:
            given["masks"] = np.stack(regions.masks).astype(np.int16) + _LIFT
        if regions and regions.boxes:
            given |= {"bboxes": np.stack([*regions.boxes.values()]), "keys": [*regions.boxes]}
        made = (self._with_boxes if "bboxes" in given else self.compiled).on_data(given, seed)
        boxes = dict(zip(map(int, made.get("keys", ())), made.get("bboxes", ()), strict=True))
        return made["image"], regions and Regions([*map(_lowered, made.get("masks", ()))], boxes)


class Torchvision(Library):
    """A list of torchvision or timm transforms, for `Augment`.

    The first step receives a PIL image, and the last step must return `uint8` images of a fixed
    size. A built-in crop can be one of the steps. The list runs on worker threads if every step is
    compiled. Otherwise it runs in worker processes, whose global generators can be seeded.

    Args:
        transforms: The transforms, in the order in which they are applied.

    Example:
        >>> Torchvision([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandAugment()])
    """

    takes = PIL_RGB

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = list(transforms)
        self.compiled = CompiledTransform(self.transforms)

    @property
    def suits_threads(self) -> bool:
        return self.compiled.whole(self.takes) is not None

    def apply(self, image: np.ndarray, regions: Regions | None, seed: int) -> tuple[Any, Any]:
        if regions is None:
            return self.compiled.on_inputs([Image.fromarray(image)], seed), None
        return self._with_regions(Image.fromarray(image), regions, seed)

    def _with_regions(self, image: Image.Image, regions: Regions, seed: int) -> tuple[Any, Regions]:
        from torchvision.transforms.v2 import Transform
        from torchvision.tv_tensors import BoundingBoxes, Mask

        rows = torch.tensor(np.array([*regions.boxes.values()], np.float32).reshape(-1, 4))
        form = {"format": "XYXY", "canvas_size": (image.height, image.width)}
        targets = {
            "masks": [Mask(mask.astype(np.int16) + _LIFT) for mask in regions.masks],
            "boxes": BoundingBoxes(rows, **form),
            "whole": BoundingBoxes(rows.clone(), **form, clamping_mode=None),
            "labels": torch.tensor([*regions.boxes], dtype=torch.int64),
        }
        for transform in self.compiled.steps:
            if not isinstance(transform, Transform) and not hasattr(transform, "rule"):
                raise UserError(
                    f"{type(transform).__name__} cannot move a mask or a box with its image. Take "
                    "the transforms under `augment` from torchvision.transforms.v2."
                )
        image, targets = self.compiled.on_inputs((image, targets), seed)
        boxes, whole, keys = (np.asarray(targets[name]) for name in ("boxes", "whole", "labels"))
        is_kept = is_visible(boxes, whole)
        kept = dict(zip(keys[is_kept].tolist(), boxes[is_kept], strict=True))
        return image, Regions([*map(_lowered, targets["masks"])], kept)


def _lowered(mask: Any) -> np.ndarray:
    mask = np.asarray(mask)
    return np.where(mask < _LIFT, IGNORE, mask - _LIFT)


def is_visible(clipped: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return True for each box that keeps enough of its area after clipping."""
    left, had = (boxes[:, 2:] - boxes[:, :2] for boxes in (clipped, whole))
    return (left > 0.01).all(axis=1) & (left.prod(axis=1) >= LEAST_VISIBLE * had.prod(axis=1))


def from_compose(compose: Any, inputs: ModelInputs) -> tuple[Library, ModelInputs]:
    """Convert a user's Compose to a `Library`, and to `ModelInputs` with its normalisation.

    Conversions at the end of the Compose are left to Stoker, so that a GPU can be sent `uint8`.
    """
    compiled = compose if isinstance(compose, CompiledTransform) else CompiledTransform(compose)
    steps = [*compiled.steps]
    if steps and name_of(steps[0]) == "ToPILImage":
        del steps[0]
    for step in steps:
        if name_of(step) in _TO_UNIT_FLOATS and getattr(step, "dtype", None) != torch.uint8:
            inputs = replace(inputs, mean=(0.0,) * 3, std=(1.0,) * 3)
        elif name_of(step) == "Normalize":
            if getattr(step, "normalization", "standard") != "standard":
                raise UserError("Normalize under `augment` needs a fixed mean and std. Pass both.")
            mean, std = (np.broadcast_to(np.asarray(x), 3).tolist() for x in (step.mean, step.std))
            inputs = replace(inputs, mean=tuple(mean), std=tuple(std))
    head = [*steps]
    while head and name_of(head[-1]) in _CONVERSIONS:
        head.pop()
    converts_early = any(
        name_of(step) in {*_TO_UNIT_FLOATS, "Normalize"}
        and getattr(step, "dtype", None) != torch.uint8
        for step in head
    )
    kept = steps if converts_early else head
    made = (
        Albumentations(kept, compiled.chance) if compiled.is_albumentations else Torchvision(kept)
    )
    made.gives_floats = converts_early
    return made, inputs


def _gives_floats(dtype: object) -> UserError:
    return UserError(
        f"The transforms under `augment` give {dtype} images, not uint8. Remove Normalize, "
        "ToTensor and similar steps, because images are normalised later, on the device."
    )


def different_sizes(one: Sequence[int], name: str, other: Sequence[int]) -> UserError:
    """Return the error for transforms whose results cannot form a batch."""
    return UserError(
        f"The transforms under `augment` give images of different sizes: {tuple(one)} for {name}, "
        f"{tuple(other)} for another. Add a crop or a resize to a fixed size."
    )


def stacked(
    results: Sequence[Any], pixels: Pixels, rows: np.ndarray, are_floats: bool
) -> np.ndarray:
    """Stack a library's transformed images into an NHWC array, after checking dtype and size."""
    images: list[np.ndarray] = []
    for row, result in zip(rows, results, strict=True):
        is_tensor = isinstance(result, torch.Tensor)
        image = np.atleast_3d(result.movedim(0, -1).numpy() if is_tensor else np.asarray(result))
        if image.dtype != np.uint8 and not are_floats:
            raise _gives_floats(image.dtype)
        if images and image.shape[:2] != images[0].shape[:2]:
            raise different_sizes(image.shape[:2], pixels.source.name(row), images[0].shape[:2])
        images.append(np.broadcast_to(image, (*image.shape[:2], 3)))  # Grey becomes RGB.
    with stage("collate"):
        return np.stack(images)
