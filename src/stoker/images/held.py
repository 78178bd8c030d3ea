"""Images on the model's device, where a pad-crop and a flip are one indexing call."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import pad

from stoker.images.augment import Transform
from stoker.images.compiled.one_pass import make_batch
from stoker.images.crops import CenterCrop, ModelCrop, PadCrop
from stoker.images.pixels import Pixels
from stoker.samples.fetcher import uploaded

# Apart from a shift and a flip, each of these gives the same pixels in every epoch.
FixedCrop = CenterCrop | ModelCrop | PadCrop


def why_not_held(transform: Transform) -> str | None:
    """The cause and the fix, if a device cannot make this transform's batches."""
    if type(transform) in (CenterCrop, ModelCrop, PadCrop):
        return None
    return (
        f"the device cannot make the same pixels as {type(transform).__name__}. "
        "It can with augment=cifar, none or on_device."
    )


class HeldImages:
    """These rows of `pixels`, as NHWC squares with a black border that a pad-crop may reach."""

    def __init__(self, pixels: Pixels, rows: np.ndarray, crop: Transform, training: bool) -> None:
        assert isinstance(crop, FixedCrop)
        self.pixels, self.rows, self.crop, self.training = pixels, rows, crop, training
        self.padding = crop.padding if isinstance(crop, PadCrop) else 0
        self.nbytes = len(rows) * 3 * (crop.size + 2 * self.padding) ** 2

    def upload(self, device: torch.device) -> None:
        crop = self.crop
        fixed = CenterCrop(crop.size) if isinstance(crop, PadCrop) else replace(crop, flip=0.0)

        def fetch(rows: np.ndarray) -> dict[str, torch.Tensor]:
            if isinstance(fixed, ModelCrop):
                images = fixed(self.pixels, self.rows[rows], np.random.default_rng(0))
            else:
                draw = partial(fixed.windows_of_step, seed=0)
                found, windows = self.pixels.locate(self.rows[rows], draw, self.training)
                images = make_batch(found, (crop.size, crop.size), windows).transpose(0, 2, 3, 1)
            return {"squares": pad(torch.from_numpy(images), [0, 0, *[self.padding] * 4])}

        self._squares = uploaded(fetch, len(self.rows), device)["squares"]
        forwards = torch.arange(crop.size, device=device)
        self._orders = torch.stack([forwards, forwards.flip(0)])

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """For each sample: the top and left of its crop, and whether it is mirrored."""
        shapes = np.full((len(rows), 2), self.crop.size)
        windows = self.crop.windows_of_step(shapes, seed)
        return np.column_stack([windows[:, 5:] + self.padding, windows[:, 4]])

    def batch(self, rows: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
        tops, lefts, flips = drawn.unbind(1)
        if self.padding or self.crop.flip:
            ys, xs = tops[:, None] + self._orders[0], lefts[:, None] + self._orders[flips]
            images = self._squares[rows[:, None, None], ys[:, :, None], xs[:, None, :]]
        else:
            images = self._squares[rows]
        return images.permute(0, 3, 1, 2)
