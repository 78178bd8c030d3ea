"""Erasing, MixUp and CutMix: on a whole batch of normalised images, wherever it is."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import one_hot

from stoker.images.device import upload

ERASED_AREA, ERASED_RATIO = (0.02, 1 / 3), 3.3  # As in torchvision's RandomErasing.


@dataclass(frozen=True)
class Mixing:
    """`mixup` and `cutmix` are the alpha of a Beta distribution, and `erase` is a chance."""

    mixup: float
    cutmix: float
    erase: float

    @property
    def is_on(self) -> bool:
        return bool(self.mixup or self.cutmix or self.erase)

    def __call__(
        self,
        images: torch.Tensor,
        labels: torch.Tensor,
        num_classes: int,
        seed: int | None,
        features: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """The entries of the batch that change. `num_classes` is 0 for tags and values."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        rng = np.random.default_rng([seed, 2])  # The loader and the colours have other streams.
        if self.erase:
            images = _erased(images, self.erase, rng)
        if not (self.mixup or self.cutmix):
            return {"image": images}

        # Each sample is mixed with the one before it, and `share` is that one's part.
        if self.cutmix and (not self.mixup or rng.random() < 0.5):
            images, share = _cut_and_pasted(images, rng.beta(self.cutmix, self.cutmix), rng)
        else:
            share = rng.beta(self.mixup, self.mixup)
            share = min(share, 1 - share)
            images = images.lerp(_partners(images), share)
        soft = one_hot(labels, num_classes) if num_classes else labels
        soft = soft if soft.is_floating_point() else soft.to(images.dtype)
        mixed = {
            "image": images,
            "label": soft.lerp(_partners(soft), share),
            "own_label": labels,
            "other_label": _partners(labels),
            "other_share": images.new_full((len(images),), share),
        }
        if features is not None:
            mixed["features"] = features + share * (_partners(features) - features)
        return mixed


def _partners(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([values[-1:], values[:-1]])  # Unlike `roll`, this keeps channels last.


def _cut_and_pasted(
    images: torch.Tensor, area: float, rng: np.random.Generator
) -> tuple[torch.Tensor, float]:
    shape = np.array(images.shape[2:])
    centre, half = rng.integers(shape), (shape * math.sqrt(area) / 2).astype(int)
    (top, left), (bottom, right) = (centre - half).clip(0), np.minimum(centre + half, shape)
    box = (..., slice(top, bottom), slice(left, right))
    mixed = images.clone()
    mixed[box] = _partners(images[box])
    return mixed, float((bottom - top) * (right - left) / shape.prod())


def _erased(images: torch.Tensor, chance: float, rng: np.random.Generator) -> torch.Tensor:
    """Each chosen image has a box of its own filled with the mean colour."""
    count, shape = len(images), np.array(images.shape[2:])
    areas = shape.prod() * rng.uniform(*ERASED_AREA, count) * (rng.random(count) < chance)
    ratios = ERASED_RATIO ** rng.uniform(-1, 1, count)
    sides = np.minimum(np.sqrt([areas * ratios, areas / ratios]).T.round().astype(int), shape)
    starts = rng.integers(shape - sides + 1)
    places = np.arange(shape.max())
    inside = (starts[..., None] <= places) & (places < (starts + sides)[..., None])
    rows, columns = upload(inside, images.device).bool().unbind(1)
    boxes = rows[:, None, : shape[0], None] & columns[:, None, None, : shape[1]]
    return images.clone().masked_fill_(boxes, 0)
