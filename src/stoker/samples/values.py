"""Values: reading them with all their digits, and their scale."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.errors import UserError, some_of
from stoker.samples.labels import is_number, is_tag_set, marks_a_gap


@dataclass(frozen=True)
class ValueTable:
    """Rows of values, in which NaN is a gap. A batch has them as `dtype`."""

    values: np.ndarray
    dtype: type = np.float32

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows].astype(self.dtype, copy=False)

    @property
    def width(self) -> int:
        return self.values[0].size

    def strata(self) -> np.ndarray:
        """For a hold-out, a row counts as the fifth of the range that its first value is in."""
        first: np.ndarray = self.values.reshape(len(self), -1)[:, 0].astype(self.dtype)
        return np.argsort(np.argsort(first)) * 5 // len(first)


def parse_values(labels: Sequence[str], where: str) -> dict[str, list[float]]:
    """The numbers of each label. One of several may be missing."""
    rows = {label: label.split("\0")[is_tag_set(label) :] for label in labels if label}
    cells = [cell for row in rows.values() for cell in _without_gaps(row)]
    if odd := [repr(cell) for cell in cells if not is_number(cell)]:
        raise UserError(
            f"data.targets=values needs numbers, and {where} has {some_of(odd, 5)}. Mend them, "
            "or leave them out with data.ignore_labels."
        )
    if odd := [cell for cell in cells if re.search(r",\d{3}$", cell)]:
        raise UserError(f"In {where}, {odd[0]} could be read in two ways. Write it with no comma.")
    return {
        label: [float(cell.replace(",", ".")) if is_number(cell) else np.nan for cell in row]
        for label, row in rows.items()
    }


def value_scales(values: np.ndarray, counts: np.ndarray | None = None) -> dict[str, list[float]]:
    """The mean and deviation of each column, where each row stands for `counts` samples."""
    values = values.reshape(len(values), -1).astype(np.float64)
    weights = ~np.isnan(values) * (1 if counts is None else counts[:, None])
    if not (known := weights.any(axis=0)).all():
        raise UserError(
            f"No training sample has value {known.argmin() + 1} of {len(known)}. Fill in that "
            "column, or leave it out of data.label_column."
        )
    mean = np.average(np.nan_to_num(values), axis=0, weights=weights)
    std = np.sqrt(np.average(np.nan_to_num(values - mean) ** 2, axis=0, weights=weights))
    return {"value_mean": mean.tolist(), "value_std": np.where(std > 0, std, 1).tolist()}


def needs_float64(value_mean: Sequence[float], value_std: Sequence[float]) -> bool:
    """Whether values lie so far from zero that float32 would blur their differences."""
    return any(abs(mean) > 1000 * std for mean, std in zip(value_mean, value_std, strict=True))


def value_table(values: np.ndarray, scales: Mapping[str, Any]) -> ValueTable:
    """The values, to be served with as many digits as their `scales` call for."""
    is_far = "value_mean" in scales and needs_float64(scales["value_mean"], scales["value_std"])
    return ValueTable(values, np.float64 if is_far else np.float32)


def _without_gaps(row: list[str]) -> list[str]:
    """A row of nothing but gaps is kept as it is, to be refused."""
    return [cell for cell in row if cell and not marks_a_gap(cell)] or row
