"""Transforms from albumentations and torchvision, run image by image."""

import copy
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.errors import UserError
from stoker.images.pixels import Pixels
from stoker.loading.stages import stage


class Albumentations:
    """A list of albumentations' transforms, seeded for each batch."""

    suits_threads = True

    def __init__(self, transforms: Sequence[Any]) -> None:
        import albumentations

        self.compose = albumentations.Compose(list(transforms))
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
