"""The field of `data=arrays`: the rows of an array, which may be images."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch

from stoker.core.errors import UserError
from stoker.core.host import Host
from stoker.core.parallel import stage
from stoker.images.depth import PixelFormat, Range, to_bytes
from stoker.images.device import ModelInputs, denormalize, normalize
from stoker.samples.field import DeviceStep, FixedField, StoredValues, Workload
from stoker.samples.info import ModelSpec

CHEAP_BATCH_BYTES = 200_000
_FORMS = {
    "bytes": "images of uint8",
    "deep": "images of whole numbers with more than 8 bits",
    "numbers": "numbers that are not read as images",
}


class HasValues(Protocol):
    """An object that provides an array. Its `str` names it in messages."""

    @property
    def values(self) -> np.ndarray: ...


@dataclass
class InRam:
    """An array in memory, which has no file."""

    values: np.ndarray

    def __str__(self) -> str:
        return "The input"


class Array(FixedField):
    """A field whose samples are the rows of an array.

    A batch has images under `image`, as NCHW `uint8`. Other data is under `input`, with integers as
    `int64` and floats as `float32`.

    Args:
        array: The array, whose first axis counts the samples.
        pixel_range: The values of black and white, if the samples are images of more than 8 bits.
        inputs: The normalisation that the network expects of images.
        title: The text that precedes a sample's index in messages.
    """

    # The trained model that these samples are an input for, if any.
    model: ModelSpec | None = None

    def __init__(
        self,
        array: HasValues,
        pixel_range: Range | None = None,
        inputs: ModelInputs | None = None,
        title: str = "",
    ) -> None:
        super().__init__(range(len(array.values)))
        self.array, self.pixel_range, self.title = array, pixel_range, title
        self.inputs = inputs or ModelInputs()
        self.is_image = bool(pixel_range) or form_of(array.values) == "bytes"

    @classmethod
    def for_model(cls, array: HasValues, model: ModelSpec, inputs: ModelInputs) -> Self:
        """Build the field for a trained model's input, which must match the training format."""
        values, shape = array.values, model.facts.get("input_shape")
        form = model.preprocessing.get("form")
        pixel_range = PixelFormat.of_model(model.preprocessing).pixel_range
        is_numbers = values.ndim and len(values) and values.dtype.kind in "biuf"
        if is_numbers and form and form != form_of(values) and values.ndim > 2:
            raise UserError(
                f"This model was trained on {_FORMS[form]}, but the input is {values.dtype} "
                f"{values.shape}, which it would scale differently. Convert the input to the "
                "dtype of the training data."
            )
        if is_numbers and (values.ndim > 2 or not pixel_range):
            field = cls(array, pixel_range, inputs)
            if [*field.tensor_of(np.arange(1)).shape[1:]] == shape:
                return field
        raise UserError(
            f"This model takes an array of samples of the shape {shape}, and the input is "
            f"{values.dtype} {values.shape}. Its first axis must count the samples."
        )

    def from_inputs(self, items: Any) -> Self:
        assert self.model
        return self.for_model(InRam(np.asarray(items)), self.model, self.inputs)

    def read(self, source: int) -> np.ndarray:
        return np.array(self.array.values[source])

    def name(self, source_row: int) -> str:
        return f"{self.title}{source_row}"

    def original(self, source_row: int) -> np.ndarray:
        return self.read(source_row)

    def workload(self, batch_size: int, host: Host) -> Workload:
        batch_bytes = batch_size * self.tensor_of(np.arange(min(1, len(self)))).nbytes
        return Workload(True, batch_bytes, is_cheap=batch_bytes < CHEAP_BATCH_BYTES)

    def batch(self, values: StoredValues, rng: np.random.Generator) -> dict[str, torch.Tensor]:
        return {"image" if self.is_image else "input": self.tensor_of(values.rows)}

    def prepare(self, batch: Any, name: str, step: DeviceStep) -> Any:
        if "image" not in batch:
            return batch
        prepared = copy.copy(batch)
        prepared["image"] = normalize(batch["image"], self.inputs)
        return prepared

    def show(self, batch: Any, name: str) -> np.ndarray | None:  # type: ignore[override]
        return denormalize(batch["image"], self.inputs) if "image" in batch else None

    def for_export(self, inputs: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
        assert self.model
        if "image" in inputs:
            known = self.model.preprocessing
            return "arrays", {key: known.get(key) for key in ("mean", "std", "pixel_range")}
        return "arrays", {"dtype": str(inputs["input"].dtype).removeprefix("torch.")}

    def tensor_of(self, source_rows: np.ndarray) -> torch.Tensor:
        """Return these rows of the array as the tensor of a batch."""
        with stage("read"):
            stacked = self.array.values[source_rows]
        if self.is_image:
            return _as_images(to_bytes(stacked, self.pixel_range) if self.pixel_range else stacked)
        is_float = stacked.dtype.kind == "f"
        stacked = stacked.astype(np.float32 if is_float else np.int64, copy=False)
        if is_float and not np.isfinite(stacked).all():
            row = source_rows[np.argwhere(~np.isfinite(stacked))[0, 0]]
            raise UserError(f"{self.array} has NaN or infinity in row {row}. Fill in such values.")
        return torch.from_numpy(stacked)


def form_of(values: np.ndarray) -> str:
    """Classify an array as "bytes" (`uint8` images), "deep" (other integer images) or "numbers"."""
    has_colours = values.ndim == 4 and {1, 3} & {values.shape[1], values.shape[3]}
    is_grey = values.ndim == 3 and values.dtype in (np.uint8, np.uint16)
    if values.dtype.kind in "iu" and (has_colours or is_grey):
        return "bytes" if values.dtype == np.uint8 else "deep"
    return "numbers"


def _as_images(values: np.ndarray) -> torch.Tensor:
    """Convert `uint8` images that are NHW, NHWC or NCHW to NCHW with three channels."""
    images = torch.from_numpy(values[..., None] if values.ndim == 3 else values)
    if images.shape[3] in (1, 3):
        images = images.permute(0, 3, 1, 2)
    return images.repeat(1, 3, 1, 1) if images.shape[1] == 1 else images
