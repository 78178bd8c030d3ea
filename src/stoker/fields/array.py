"""The field of `data=arrays`: the rows of an array, which may be images."""

from typing import Protocol

import numpy as np
import torch

from stoker.errors import UserError
from stoker.fields.field import FixedField, StoredValues
from stoker.images.depth import Range, to_bytes
from stoker.loading.stages import stage


class HasValues(Protocol):
    """An array that names itself in messages, and may pickle as its path."""

    @property
    def values(self) -> np.ndarray: ...


class Array(FixedField):
    """A batch has images as NCHW bytes, whole numbers as int64, and the rest as float32.

    `pixel_range` is given if the samples are images of more than 8 bits.
    """

    def __init__(self, array: HasValues, pixel_range: Range | None = None) -> None:
        super().__init__(range(len(array.values)))
        self.array, self.pixel_range = array, pixel_range
        self.is_image = bool(pixel_range) or form_of(array.values) == "bytes"

    @property
    def usual_name(self) -> str:
        """What a batch calls such a field."""
        return "image" if self.is_image else "input"

    def read(self, source: int) -> np.ndarray:
        return np.array(self.array.values[source])

    def original(self, source_row: int) -> np.ndarray:
        return self.read(source_row)

    def batch(self, values: StoredValues, rng: np.random.Generator) -> torch.Tensor:
        with stage("read"):
            stacked = self.array.values[values.rows]
        if self.is_image:
            return _as_images(to_bytes(stacked, self.pixel_range) if self.pixel_range else stacked)
        is_float = stacked.dtype.kind == "f"
        stacked = stacked.astype(np.float32 if is_float else np.int64, copy=False)
        if is_float and not np.isfinite(stacked).all():
            row = values.rows[np.argwhere(~np.isfinite(stacked))[0, 0]]
            raise UserError(f"{self.array} has NaN or infinity in row {row}. Fill in such values.")
        return torch.from_numpy(stacked)


def form_of(values: np.ndarray) -> str:
    """`bytes` or `deep` for whole numbers that are shaped as images, and otherwise `numbers`."""
    has_colours = values.ndim == 4 and {1, 3} & {values.shape[1], values.shape[3]}
    is_grey = values.ndim == 3 and values.dtype in (np.uint8, np.uint16)
    if values.dtype.kind in "iu" and (has_colours or is_grey):
        return "bytes" if values.dtype == np.uint8 else "deep"
    return "numbers"


def _as_images(values: np.ndarray) -> torch.Tensor:
    """Bytes that are NHW, NHWC or NCHW, as three-channel NCHW."""
    images = torch.from_numpy(values[..., None] if values.ndim == 3 else values)
    if images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2)
    return images.repeat(1, 3, 1, 1) if images.shape[1] == 1 else images
