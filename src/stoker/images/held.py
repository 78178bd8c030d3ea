"""Images on the model's device, where a pad-crop and a flip are one indexing call."""

from dataclasses import dataclass

import numpy as np
import torch

from stoker.images.crops import CenterCrop, ModelCrop, PadCrop
from stoker.loading.batch import Batch
from stoker.loading.plan import Step
from stoker.loading.resident import HeldRows

# Apart from a shift and a flip, each of these gives the same pixels in every epoch.
FIXED_CROPS = (CenterCrop, ModelCrop, PadCrop)


@dataclass
class HeldImages(HeldRows):
    """`squares` are NHWC, with a black border of `padding`."""

    squares: torch.Tensor
    crop: CenterCrop | ModelCrop | PadCrop
    padding: int

    def __post_init__(self) -> None:
        forwards = torch.arange(self.crop.size, device=self.squares.device)
        self._orders = torch.stack([forwards, forwards.flip(0)])

    def draw(self, step: Step) -> np.ndarray:
        """The row, the top and left of the crop, and whether it is mirrored."""
        shapes = np.full((len(step.rows), 2), self.crop.size)
        boxes, flips = self.crop.draw(shapes, np.random.default_rng(step.seed))
        corners = boxes[:, :2] + self.padding if self.padding else np.zeros_like(shapes)
        return np.column_stack([step.rows, corners, flips])

    def batch(self, drawn: torch.Tensor) -> Batch:
        rows, tops, lefts, flips = drawn.unbind(1)
        if self.padding or self.crop.flip:
            ys, xs = tops[:, None] + self._orders[0], lefts[:, None] + self._orders[flips]
            images = self.squares[rows[:, None, None], ys[:, :, None], xs[:, None, :]]
        else:
            images = self.squares[rows]
        return Batch(image=images.permute(0, 3, 1, 2), **super().batch(drawn))
