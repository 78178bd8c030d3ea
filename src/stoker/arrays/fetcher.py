"""A batch of arrays, by one indexing call."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from stoker.arrays.files import StoredArray
from stoker.errors import UserError
from stoker.images.depth import Range, to_bytes
from stoker.loading.batch import Batch, tensor_bytes
from stoker.loading.resident import HeldRows, uploaded
from stoker.loading.stages import stage


@dataclass(frozen=True)
class ArrayFetcher:
    """Row `i` of a split is `samples[rows[i]]`, and has the target `targets[i]`."""

    suits_threads: ClassVar[bool] = True

    samples: StoredArray
    rows: np.ndarray
    targets: np.ndarray
    pixel_range: Range | None = None  # Set if the samples are images of more than 8 bits.

    def __call__(self, rows: np.ndarray, seed: int) -> Batch:
        with stage("read"):
            values = self.samples.values[self.rows[rows]]
        batch = Batch(
            label=torch.from_numpy(self.targets[rows]),
            index=torch.from_numpy(rows.astype(np.int64)),
        )
        if self.pixel_range or form_of(values) == "bytes":
            batch["image"] = _as_images(
                to_bytes(values, self.pixel_range) if self.pixel_range else values
            )
            return batch
        is_float = values.dtype.kind == "f"
        values = values.astype(np.float32 if is_float else np.int64, copy=False)
        if is_float and not np.isfinite(values).all():
            row = self.rows[rows[np.argwhere(~np.isfinite(values))[0, 0]]]
            raise UserError(
                f"{self.samples} has NaN or infinity in row {row}. Fill in such values."
            )
        batch["input"] = torch.from_numpy(values)
        return batch

    def why_not_held(self) -> None:
        """Any array can be held on the device, if it fits."""

    def held_bytes(self) -> int:
        return len(self.rows) * tensor_bytes(self(np.arange(1), 0))

    def hold(self, device: torch.device) -> HeldRows:
        return HeldRows(uploaded(lambda rows: self(rows, 0), len(self.rows), device))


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
