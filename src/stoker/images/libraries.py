"""Transforms from albumentations and torchvision, run image by image."""

import copy
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.core.errors import UserError
from stoker.core.parallel import stage
from stoker.images.compiled.one_pass import IGNORE
from stoker.images.device import ModelInputs
from stoker.images.geometry import LEAST_VISIBLE, is_visible
from stoker.images.pixels import Pixels

_TO_UNIT_FLOATS = {"ToTensor", "ToDtype", "ToFloat", "ConvertImageDtype"}
_CONVERSIONS = _TO_UNIT_FLOATS | {"Normalize", "ToImage", "PILToTensor", "ToTensorV2", "ToPILImage"}
_LIFT = (
    256  # Masks are raised by this, so that whatever a library fills in can be told from a class.
)


@dataclass
class Regions:
    """The masks and the boxes on one image, in its pixels. A box keeps its key, or is dropped."""

    masks: list[np.ndarray] = field(default_factory=list)
    boxes: dict[int, Any] = field(default_factory=dict)


class Library:
    """Transforms that take one image at a time, and can move its masks and boxes with it."""

    suits_threads: bool

    def __call__(self, pixels: Pixels, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        transform = self.seeded(rng)
        return stacked([transform(pixels[row], None)[0] for row in rows], pixels, rows)

    def seeded(self, rng: np.random.Generator) -> Callable[[np.ndarray, Any], tuple[Any, Any]]:
        """For one batch: a function from an image and its `Regions`, or None, to the same."""
        raise NotImplementedError


class Albumentations(Library):
    """A list of albumentations' transforms, seeded for each batch."""

    suits_threads = True

    def __init__(self, transforms: Sequence[Any], p: float = 1.0) -> None:
        import albumentations

        self.compose = albumentations.Compose(list(transforms), p=p)
        self._per_thread = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {"compose": self.compose}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.compose, self._per_thread = state["compose"], threading.local()

    def seeded(self, rng: np.random.Generator) -> Callable[[np.ndarray, Any], tuple[Any, Any]]:
        generators, composes = (rng, random.Random(int(rng.integers(2**63)))), {}

        def transform(image: np.ndarray, regions: Regions | None) -> tuple[Any, Regions | None]:
            has_boxes = bool(regions and regions.boxes)
            if has_boxes not in composes:
                composes[has_boxes] = self._own_compose(has_boxes)
                composes[has_boxes].set_random_state(*generators)
            # The copy is for transforms that work in place: the cache is read-only.
            given: dict[str, Any] = {"image": image.copy()}
            if regions and regions.masks:
                given["masks"] = np.stack(regions.masks).astype(np.int16) + _LIFT
            if regions and has_boxes:
                given |= {"bboxes": np.stack([*regions.boxes.values()]), "keys": [*regions.boxes]}
            made = composes[has_boxes](**given)
            boxes = dict(zip(map(int, made.get("keys", ())), made.get("bboxes", ()), strict=True))
            return made["image"], regions and Regions(
                [*map(_lowered, made.get("masks", ()))], boxes
            )

        return transform

    def _own_compose(self, has_boxes: bool) -> Any:
        """Seeding changes a Compose, so each thread has copies of its own."""
        import albumentations

        own = vars(self._per_thread)
        if (name := f"boxes={has_boxes}") not in own:
            own[name] = compose = copy.deepcopy(self.compose)
            if has_boxes:
                rules = {"label_fields": ["keys"], "min_visibility": LEAST_VISIBLE, "clip": True}
                boxes = albumentations.BboxParams("pascal_voc", **rules)
                own[name] = albumentations.Compose(compose.transforms, boxes, p=compose.p)
        return own[name]


class Torchvision(Library):
    """The transforms are given PIL images, which both versions of torchvision's accept."""

    suits_threads = False  # They draw from torch's global generator.

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def seeded(self, rng: np.random.Generator) -> Callable[[np.ndarray, Any], tuple[Any, Any]]:
        return self._transform

    def _transform(self, array: np.ndarray, regions: Regions | None) -> tuple[Any, Regions | None]:
        image = Image.fromarray(array)
        if regions is not None:
            return self._with_regions(image, regions)
        for transform in self.transforms:
            image = transform(image)
        return image, None

    def _with_regions(self, image: Image.Image, regions: Regions) -> tuple[Any, Regions]:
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
        for transform in self.transforms:
            if not isinstance(transform, Transform):
                raise UserError(
                    f"{type(transform).__name__} cannot move a mask or a box with its image. Take "
                    "the transforms under `augment` from torchvision.transforms.v2."
                )
            image, targets = transform(image, targets)
        boxes, whole, keys = (np.asarray(targets[name]) for name in ("boxes", "whole", "labels"))
        is_kept = is_visible(boxes, whole)
        kept = dict(zip(keys[is_kept].tolist(), boxes[is_kept], strict=True))
        return image, Regions([*map(_lowered, targets["masks"])], kept)


def _lowered(mask: Any) -> np.ndarray:
    mask = np.asarray(mask)
    return np.where(mask < _LIFT, IGNORE, mask - _LIFT)


def is_compose(augment: object) -> bool:
    """Whether this is a transform of torchvision or albumentations, such as a `Compose`."""
    return type(augment).__module__.startswith(("torchvision.", "albumentations."))


def from_compose(
    compose: Any, inputs: ModelInputs
) -> tuple["Albumentations | Torchvision", ModelInputs]:
    """Its steps on bytes, and the `inputs` by which the engine does its conversions to floats."""
    steps = compose.transforms if type(compose).__name__ == "Compose" else [compose]
    kept = [step for step in steps if type(step).__name__ not in _CONVERSIONS]
    for step in steps:
        if type(step).__name__ in _TO_UNIT_FLOATS:
            inputs = replace(inputs, mean=(0.0,) * 3, std=(1.0,) * 3)
        elif type(step).__name__ == "Normalize":
            if getattr(step, "normalization", "standard") != "standard":
                raise UserError("Normalize under `augment` needs a fixed mean and std. Give those.")
            mean, std = (np.broadcast_to(values, 3).tolist() for values in (step.mean, step.std))
            inputs = replace(inputs, mean=tuple(mean), std=tuple(std))
    if type(compose).__module__.startswith("albumentations."):
        return Albumentations(kept, compose.p if steps != [compose] else 1.0), inputs
    # Steps such as RandomErasing follow a conversion, and need a tensor.
    from torchvision.transforms.v2 import PILToTensor

    first = next((at for at, step in enumerate(steps) if step not in kept), len(steps))
    after = [PILToTensor(), *kept[first:]] if kept[first:] else []
    return Torchvision([*kept[:first], *after]), inputs


def stacked(results: Sequence[Any], pixels: Pixels, rows: np.ndarray) -> np.ndarray:
    """What a library has made of these rows, as NHWC."""
    images: list[np.ndarray] = []
    for row, result in zip(rows, results, strict=True):
        is_tensor = isinstance(result, torch.Tensor)
        image = np.atleast_3d(result.movedim(0, -1).numpy() if is_tensor else np.asarray(result))
        if image.dtype != np.uint8:
            raise UserError(
                f"The transforms under `augment` give {image.dtype} images, not uint8. Remove "
                "Normalize, ToTensor and their like: normalising follows on the device."
            )
        if images and image.shape[:2] != images[0].shape[:2]:
            raise UserError(
                f"The transforms under `augment` give images of different sizes: {image.shape[:2]} "
                f"for {pixels.source.name(row)}, {images[0].shape[:2]} for another. "
                "Add a crop or a resize to a fixed size."
            )
        images.append(np.broadcast_to(image, (*image.shape[:2], 3)))  # Grey becomes RGB.
    with stage("collate"):
        return np.stack(images)
