"""`Augment`, which divides an `augment=` choice between the loader and the model's device."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge, Le

from stoker.core.errors import UserError
from stoker.images.compiled.calls import Drawn, ImagePointers, Program
from stoker.images.compiled.instructions import Tone
from stoker.images.crops import (
    CenterCrop,
    Crop,
    ModelCrop,
    PadCrop,
    RandomResizedCrop,
    Size,
    crop_for_size,
    sides_of,
)
from stoker.images.device import Mixing, ModelInputs, executed
from stoker.images.libraries import Library, Torchvision
from stoker.images.rules import NOTHING, Rule, program_of, sequence, tone

Transform = Crop | Library
NAMES = ("imagenet", "cifar", "none", "randaugment", "trivial", "simclr", "rotate")


@dataclass(frozen=True)
class Augment:
    """The transforms of training and of evaluation, and the steps that run on the model's device.

    Args:
        train: A `Crop`, or a `Torchvision` or `Albumentations` list, for training.
        val: The transform for validation, testing and prediction.
        color_jitter: How much to vary brightness, contrast and saturation. 0 turns it off.
        on_device: If True, the training crop runs on the model's device.
        mixup: The alpha of MixUp's Beta distribution, such as 0.2.
        cutmix: The alpha of CutMix's Beta distribution, such as 1.
        erase: The probability that a random rectangle of an image is filled with the mean colour.

    Example:
        >>> Augment(RandomResizedCrop(224, flip=0.5), CenterCrop(224), color_jitter=0.4)
    """

    train: Transform
    val: Transform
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

    @cached_property
    def has_device_part(self) -> bool:
        return self.on_device or bool(self.color_jitter)

    @cached_property
    def mixing(self) -> Mixing | None:
        """The steps that follow normalisation, if there are any."""
        is_on = self.mixup or self.cutmix or self.erase
        return Mixing(self.mixup, self.cutmix, self.erase) if is_on else None

    def for_evaluation(self) -> "Augment":
        """Return an `Augment` that applies only the transform `val`, also in training."""
        return Augment(self.val, self.val)

    def for_model(self, inputs: ModelInputs) -> "Augment":
        """Return a copy in which each `ModelCrop` matches the preprocessing in `inputs`."""
        train, val = (
            t.for_model(inputs) if isinstance(t, ModelCrop) else t for t in (self.train, self.val)
        )
        return replace(self, train=train, val=val)

    def in_loader(self, train: bool) -> Transform:
        """Return the transform that the loader applies."""
        if not train:
            return self.val
        if self.on_device and isinstance(self.train, Crop):
            # The device needs images of one size. A resized crop gets a margin to crop from.
            spare = 1 if isinstance(self.train, PadCrop) else 8 / 7
            return CenterCrop([round(side * spare) for side in sides_of(self.train.size)])
        return self.train

    def program(self, first: Rule, jitters: bool) -> Program:
        """Return a program of the rule `first`, followed by colour jitter if `jitters` is set.

        The jitter's random numbers do not depend on `first`.
        """
        factor = 1 - self.color_jitter, 1 + self.color_jitter
        is_on = jitters and self.color_jitter
        return program_of(sequence(first, tone(Tone.JITTER, *[factor] * 3) if is_on else NOTHING))

    def after_transfer(self, images: torch.Tensor, seed: int | None) -> torch.Tensor:
        """Apply the device's part of the augmentation. Pixel values stay between 0 and 255."""
        if not self.has_device_part:
            return images
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        shapes = ImagePointers.of_shapes(np.tile(images.shape[2:], (len(images), 1)))
        crop = self.train if self.on_device else None
        return executed(images, draw_for(self._device_program, crop, shapes, seed))

    @cached_property
    def _device_program(self) -> Program:
        rule = self.train.rule() if self.on_device else None
        return self.program(rule or NOTHING, jitters=True)


def draw_for(
    program: Program, transform: Transform | None, images: ImagePointers, seed: int
) -> Drawn:
    """Sample a program's instructions for some images, using the boxes of a custom `Crop`."""
    if isinstance(transform, Crop) and transform.has_own_boxes:
        return program.draw(
            images, seed, transform.boxes(images.shapes, np.random.default_rng(seed))
        )
    return program.draw(images, seed)


def named_augment(name: str, size: Size) -> Augment:
    """Return the augmentation that the file of this name in `conf/augment` describes."""
    if name not in NAMES:
        raise UserError(f"augment={name} is not known. Pass {', '.join(NAMES)} or an Augment.")
    if name == "imagenet":
        crop = RandomResizedCrop(size, flip=0.5, ratio=(0.75, 1.3333333))
        return Augment(crop, ModelCrop(size, default_share=0.875), color_jitter=0.4)
    if name == "cifar":
        return Augment(PadCrop(size, flip=0.5), CenterCrop(size))
    if name == "none":
        return Augment(ModelCrop(size), ModelCrop(size))
    from torchvision.transforms import v2

    steps = [crop_for_size(size)]
    if name == "simclr":
        steps = [
            v2.RandomResizedCrop(size, scale=[0.2, 1.0]),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(blur_size(size))], p=0.5),
        ]
    elif name == "rotate":
        steps += [v2.RandomVerticalFlip(), v2.RandomRotation(180, "bilinear")]
    else:
        steps.append(v2.RandAugment() if name == "randaugment" else v2.TrivialAugmentWide())
    return Augment(Torchvision(steps), ModelCrop(size))


def blur_size(size: Size) -> int:
    """Return the side of SimCLR's blur kernel, which is the odd number nearest a tenth of `size`.

    Args:
        size: The side of the images, or their height and width. The shorter side is used.

    Returns:
        An odd number of pixels.

    Example:
        >>> blur_size(224)
        23
    """
    return min(sides_of(size)) // 20 * 2 + 1
