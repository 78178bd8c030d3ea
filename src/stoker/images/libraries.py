"""Transforms from albumentations and torchvision, run image by image."""

import copy
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.errors import UserError
from stoker.images.device import ModelInputs
from stoker.images.pixels import Pixels
from stoker.loading.stages import stage

_TO_UNIT_FLOATS = {"ToTensor", "ToDtype", "ToFloat", "ConvertImageDtype"}
_CONVERSIONS = _TO_UNIT_FLOATS | {"Normalize", "ToImage", "PILToTensor", "ToTensorV2", "ToPILImage"}


class Albumentations:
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

    def __call__(self, pixels: Pixels, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Seeding changes a Compose, so each thread has a copy of its own.
        if not hasattr(self._per_thread, "compose"):
            self._per_thread.compose = copy.deepcopy(self.compose)
        compose = self._per_thread.compose
        compose.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        # The copy is for transforms that work in place: the cache is read-only.
        return _stacked(lambda image: compose(image=image.copy())["image"], pixels, rows)


class Torchvision:
    """The transforms are given PIL images, which both versions of torchvision's accept."""

    suits_threads = False  # They draw from torch's global generator.

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def __call__(self, pixels: Pixels, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _stacked(self._transform, pixels, rows)

    def _transform(self, array: np.ndarray) -> Any:
        image = Image.fromarray(array)
        for transform in self.transforms:
            image = transform(image)
        return image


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


def _stacked(
    transform: Callable[[np.ndarray], Any], pixels: Pixels, rows: np.ndarray
) -> np.ndarray:
    images: list[np.ndarray] = []
    for row in rows:
        result = transform(pixels[row])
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
