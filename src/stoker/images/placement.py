"""Map a network's masks and boxes back to the pixels of the original image."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import grid_sample

from stoker.core.errors import UserError, some_of
from stoker.images.compiled.calls import ImagePointers
from stoker.images.decode import reduced_size
from stoker.samples.samples import Samples

# Logits are upsampled in strips of this many values, because a large photo with many classes would
# otherwise take gigabytes.
_STRIP = 2**24


@dataclass(frozen=True)
class Placement:
    """The position of an original image in the network's input, after the evaluation transform.

    Args:
        height: The height of the upright original.
        width: The width of the upright original.
        box: The corners x1, y1, x2, y2 of the original, in the pixels of the network's input. The
            box is larger than the input after a crop, and smaller after padding.

    Example:
        >>> placement = Placement.of(samples, 0)
        >>> mask = placement.mask(logits[0])
    """

    height: int
    width: int
    box: tuple[float, ...]

    @classmethod
    def of(cls, samples: Samples, index: int) -> Self:
        """Return the placement of a sample's `image` field."""
        image: Any = samples.fields["image"].for_training(False)
        if not (rule := image.transform.rule(True)):
            raise UserError(
                f"The step {some_of(image.transform.python_steps())} of augment.val runs in "
                "Python, so predictions cannot be mapped back to the original image. Use only "
                "resizing, cropping and padding in augment.val."
            )
        height, width = image.upright_shape(index)
        stored = reduced_size(height, width, image.pixels.store_size)
        drawn = image.augment.program(rule, False).draw(ImagePointers.of_shapes([stored]), 0)
        _, [box] = drawn.boxes(np.array([[0, 0, stored[1], stored[0]]]), np.zeros(1, int))
        return cls(height, width, tuple(box.tolist()))

    def scaled_to(self, side: int) -> Self:
        """Return the placement for a copy of the original whose longer side is `side`."""
        scale = side / max(self.height, self.width)
        height, width = (max(1, round(scale * each)) for each in (self.height, self.width))
        return replace(self, height=height, width=width)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Convert rows of x1, y1, x2, y2 from the network's input to the original's pixels."""
        corner, end = np.reshape(self.box, (2, 2))
        shares = (np.reshape(boxes, (-1, 2, 2)) - corner) / (end - corner)
        return (shares.clip(0, 1) * [self.width, self.height]).reshape(-1, 4)

    def mask(self, logits: torch.Tensor | np.ndarray) -> torch.Tensor:
        """Upsample CHW logits to the original's size, and return each pixel's class as `uint8`."""
        logits, step = torch.as_tensor(logits), max(1, _STRIP // (len(logits) * self.width))
        strips = (
            self.resized(logits, slice(top, top + step)) for top in range(0, self.height, step)
        )
        return torch.cat([strip.max(dim=0).indices.byte() for strip in strips])

    def resized(self, values: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        """Interpolate CHW values of the network's input bilinearly at the original's pixels.

        A pixel that the transform cropped away takes the value of the nearest pixel that was kept.
        """
        left, top, right, bottom = self.box
        x = (torch.arange(self.width, device=values.device) + 0.5) / self.width
        y = (torch.arange(self.height, device=values.device)[rows] + 0.5) / self.height
        x = (left + x * (right - left)) / values.shape[2]
        y = (top + y * (bottom - top)) / values.shape[1]
        grid = 2 * torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1) - 1
        return grid_sample(values[None].float(), grid[None], "bilinear", "border", False)[0]
