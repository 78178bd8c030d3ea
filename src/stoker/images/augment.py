"""An `augment=` choice, divided into the work of the loader and the work of the device."""

from dataclasses import dataclass, replace
from typing import Annotated, Protocol

import numpy as np
import torch
from annotated_types import Ge, Le

from stoker.core.errors import UserError
from stoker.images import device
from stoker.images.compiled.one_pass import jitter_factors
from stoker.images.crops import (
    CenterCrop,
    Crop,
    ModelCrop,
    PadCrop,
    RandomResizedCrop,
    for_model,
)
from stoker.images.device import Mixing
from stoker.images.pixels import Pixels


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
    mixup: Annotated[float, Ge(0)] = 0.0
    cutmix: Annotated[float, Ge(0)] = 0.0
    erase: Annotated[float, Ge(0), Le(1)] = 0.0

    def __post_init__(self) -> None:
        if self.on_device and not isinstance(self.train, Crop):
            raise UserError(
                "augment.on_device works only with the built-in crops. Set it to false."
            )

    @property
    def has_device_part(self) -> bool:
        return self.on_device or bool(self.color_jitter)

    @property
    def mixing(self) -> Mixing:
        """What follows normalising."""
        return Mixing(self.mixup, self.cutmix, self.erase)

    def for_evaluation(self) -> "Augment":
        """Nothing but the crop `val`."""
        return Augment(self.val, self.val)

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
        if self.on_device and isinstance(crop := self.train, Crop):
            rng = np.random.default_rng([seed, 1])  # The loader's stream is that of `seed` alone.
            boxes, flips = crop.draw(np.tile(images.shape[2:], (len(images), 1)), rng)
            images = device.crop(images, boxes, flips, crop.size, isinstance(crop, PadCrop))
        if self.color_jitter:
            images = device.color_jitter(
                images, jitter_factors(self.color_jitter, len(images), seed)
            )
        return images


def named_augment(name: str, size: int) -> Augment:
    """These equal the files of the same names in `conf/augment`, as the template has them."""
    if name == "imagenet":
        crop = RandomResizedCrop(size, flip=0.5, ratio=(0.75, 1.3333333))
        return Augment(crop, ModelCrop(size, default_share=0.875), color_jitter=0.4)
    if name == "cifar":
        return Augment(PadCrop(size, flip=0.5), CenterCrop(size))
    if name == "none":
        return Augment(ModelCrop(size), ModelCrop(size))
    raise UserError(f"augment={name} is not known. Pass imagenet, cifar, none or an Augment.")
