"""An `augment=` choice, divided into the work of the loader and the work of the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Protocol

import numpy as np
import torch
from annotated_types import Ge, Le
from torch.nn.functional import pad

from stoker.errors import UserError
from stoker.images import device
from stoker.images.compiled.one_pass import Floats, Located, begin_batch
from stoker.images.crops import CenterCrop, Crop, PadCrop, for_model, takes_one_pass
from stoker.images.held import FIXED_CROPS, HeldImages
from stoker.images.mixing import Mixing
from stoker.images.pixels import Pixels, Split
from stoker.loading.batch import Batch, PreparedBatch
from stoker.loading.resident import uploaded
from stoker.loading.stages import stage
from stoker.samples.tags import TagTable
from stoker.samples.values import ValueTable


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
        rng = _device_rng(seed)
        if self.on_device and isinstance(crop := self.train, Crop):
            boxes, flips = crop.draw(np.tile(images.shape[2:], (len(images), 1)), rng)
            images = device.crop(images, boxes, flips, crop.size, isinstance(crop, PadCrop))
        if self.color_jitter:
            images = device.color_jitter(images, _factors(self.color_jitter, len(images), rng))
        return images


def _device_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, 1])  # The loader's stream is that of `seed` alone.


def _factors(strength: float, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.uniform(1 - strength, 1 + strength, (count, 3))


@dataclass(frozen=True)
class ImageFetcher:
    """Makes a batch of a split's images: as bytes, or with `floats` as the network takes them."""

    split: Split
    transform: Transform
    targets: TagTable | ValueTable | None = None  # Tags or values, of which a label is then a row.
    floats: Floats | None = None
    color_jitter: float = 0.0

    @property
    def suits_threads(self) -> bool:
        return self.transform.suits_threads

    @property
    def begins_quickly(self) -> bool:
        return takes_one_pass(self.transform) and self.split.pixels.is_all_raw

    def __call__(self, rows: np.ndarray, seed: int) -> Batch:
        with stage("augment"):
            return self.begin(rows, seed)()

    def begin(self, rows: np.ndarray, seed: int) -> Callable[[], Batch]:
        """Do all of the work but the compiled call, and return a function that does that."""
        images, fill = self._images(self.split.rows[rows], seed)
        labels = self.split.labels[rows]
        batch = (PreparedBatch if self.floats else Batch)(
            image=torch.from_numpy(images),
            label=torch.from_numpy(labels if self.targets is None else self.targets[labels]),
            index=torch.from_numpy(rows.astype(np.int64)),
        )
        batch.seed = seed

        def finish() -> Batch:
            with stage("augment"):
                fill()
            return batch

        return finish

    def why_not_held(self) -> str | None:
        if type(self.transform) in FIXED_CROPS:
            return None
        return (
            f"the device cannot make the same pixels as {type(self.transform).__name__}. "
            "It can with augment=cifar, none or on_device."
        )

    def held_bytes(self) -> int:
        crop: Any = self.transform
        return len(self.split) * 3 * (crop.size + 2 * getattr(crop, "padding", 0)) ** 2

    def hold(self, device: torch.device) -> HeldImages:
        crop: Any = self.transform
        padding = getattr(crop, "padding", 0)
        fixed = CenterCrop(crop.size) if isinstance(crop, PadCrop) else replace(crop, flip=0.0)

        def fetch(rows: np.ndarray) -> Batch:
            batch = replace(self, transform=fixed)(rows, 0)
            batch["image"] = pad(batch["image"], [padding] * 4).permute(0, 2, 3, 1)
            return batch

        tensors = uploaded(fetch, len(self.split), device)
        return HeldImages(tensors, tensors.pop("image"), crop, padding)

    def _images(self, rows: np.ndarray, seed: int) -> tuple[np.ndarray, Callable[[], None]]:
        pixels, transform, rng = self.split.pixels, self.transform, np.random.default_rng(seed)
        if takes_one_pass(transform):
            images = pixels.locate(rows)
            size, windows = (transform.size, transform.size), transform.windows(images.shapes, rng)
        else:
            made = transform(pixels, rows, rng)
            if not self.floats:
                return made.transpose(0, 3, 1, 2), lambda: None
            images, size, windows = Located.of(made), (made.shape[1], made.shape[2]), None
        strength = self.color_jitter
        jitter = _factors(strength, len(rows), _device_rng(seed)) if strength else None
        return begin_batch(images, size, windows, jitter, self.floats)
