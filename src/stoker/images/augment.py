"""An `augment=` choice, divided into the work of the loader and the work of the device."""

from dataclasses import dataclass, replace
from typing import Annotated, Protocol

import numpy as np
import torch
from annotated_types import Ge, Le

from stoker.errors import UserError
from stoker.images import device
from stoker.images.crops import CenterCrop, Crop, PadCrop, for_model
from stoker.images.pixels import Pixels, Split
from stoker.loading.batch import Batch
from stoker.loading.stages import stage


class Transform(Protocol):
    """Makes one NHWC, uint8 batch of these rows."""

    @property
    def suits_threads(self) -> bool: ...

    def __call__(
        self, pixels: Pixels, rows: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray: ...


@dataclass(frozen=True)
class Augment:
    """The transforms of training and of evaluation, and the steps that the device does."""

    train: Transform
    val: Transform  # For validation, testing and prediction alike.
    color_jitter: Annotated[float, Ge(0), Le(1)] = 0.0
    on_device: bool = False

    def __post_init__(self) -> None:
        if self.on_device and not isinstance(self.train, Crop):
            raise UserError(
                "augment.on_device works only with the built-in crops. Set it to false."
            )

    @property
    def has_device_part(self) -> bool:
        return self.on_device or bool(self.color_jitter)

    def for_model(self, inputs: device.ModelInputs) -> "Augment":
        return replace(self, train=for_model(self.train, inputs), val=for_model(self.val, inputs))

    def in_loader(self, train: bool) -> Transform:
        if not train:
            return self.val
        if self.on_device and isinstance(self.train, Crop):
            # The device needs images of one size. A resized crop gets some pixels to spare.
            size = self.train.size
            return CenterCrop(size if isinstance(self.train, PadCrop) else round(size * 8 / 7))
        return self.train

    def after_transfer(self, images: torch.Tensor, seed: int | None) -> torch.Tensor:
        """Finish a training batch's augmentation. Values stay between 0 and 255."""
        if not self.has_device_part:
            return images
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        rng = np.random.default_rng([seed, 1])  # The loader's stream is that of `seed` alone.
        if self.on_device and isinstance(crop := self.train, Crop):
            boxes, flips = crop.draw(np.tile(images.shape[2:], (len(images), 1)), rng)
            images = device.crop(images, boxes, flips, crop.size, isinstance(crop, PadCrop))
        if self.color_jitter:
            factors = rng.uniform(1 - self.color_jitter, 1 + self.color_jitter, (len(images), 3))
            images = device.color_jitter(images, factors)
        return images


@dataclass(frozen=True)
class ImageFetcher:
    """Makes a batch of a split's images, as bytes."""

    split: Split
    transform: Transform
    targets: np.ndarray | None = None  # Tags or values, of which a label is then a row.

    @property
    def suits_threads(self) -> bool:
        return self.transform.suits_threads

    def __call__(self, rows: np.ndarray, seed: int) -> Batch:
        rng = np.random.default_rng(seed)
        with stage("augment"):
            images = self.transform(self.split.pixels, self.split.rows[rows], rng)
        labels = self.split.labels[rows]
        batch = Batch(
            image=torch.from_numpy(images).permute(0, 3, 1, 2),
            label=torch.from_numpy(labels if self.targets is None else self.targets[labels]),
            index=torch.from_numpy(rows.astype(np.int64)),
        )
        batch.seed = seed
        return batch
