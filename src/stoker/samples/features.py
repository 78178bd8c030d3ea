"""Encode the table columns in `data.feature_columns` as a feature vector for each sample."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from stoker.core.console import log
from stoker.core.errors import UserError, some_of
from stoker.core.host import Host
from stoker.samples.field import FixedField, StoredValues, Workload
from stoker.samples.labels import as_text, is_number, label_of_cell, marks_a_gap

MAX_CATEGORIES = 200
# What a checkpoint stores for a column: `name`, and either `mean` and `std` or `categories`.
Encoding = dict[str, Any]


class Cells(NamedTuple):
    """A dictionary-encoded column. The cell in row `i` is `texts[places[i]]`."""

    places: np.ndarray
    texts: list[str]


def learnt_encoding(name: int | str, cells: Cells, where: str) -> Encoding:
    """Fit a column's encoding: a mean and standard deviation, or a list of categories.

    A column is numeric if most of its cells are numbers. Its other cells must then be missing
    values.
    """
    counts = np.bincount(cells.places, minlength=len(cells.texts)).tolist()
    used = {text: count for text, count in zip(cells.texts, counts, strict=True) if text and count}
    filled = {text: count for text, count in used.items() if not marks_a_gap(text)}
    if not filled:
        raise UserError(
            f"The column {name} of {where} is empty. Remove it from data.feature_columns."
        )
    if 2 * sum(count for text, count in filled.items() if is_number(text)) > sum(filled.values()):
        values, weights = (
            np.array([_number(text, name, where) for text in filled]),
            [*filled.values()],
        )
        mean = np.average(values, weights=weights)
        std = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        return {
            "name": name,
            "mean": float(mean),
            "std": float(std) if len(filled) > 1 and std else 1.0,
        }
    if len(categories := sorted({*map(label_of_cell, used)})) > MAX_CATEGORIES:
        raise UserError(
            f"The column {name} of {where} has {len(categories):,} different cells, such as "
            f"{categories[0]!r:.40}, and the limit for categories is {MAX_CATEGORIES}. Merge the "
            "rare categories, or remove the column from data.feature_columns."
        )
    return {"name": name, "categories": categories}


def width_of(encoding: Encoding) -> int:
    """Return the number of features that a column is encoded as.

    For a missing value, the last feature is 1 and the other features are 0.
    """
    return len(encoding["categories"]) + 1 if "categories" in encoding else 2


def encoded(encoding: Encoding, texts: Sequence[str], where: str) -> np.ndarray:
    """Return a float32 array with a row of features for each cell in `texts`."""
    name, width = encoding["name"], width_of(encoding)
    if "categories" not in encoding:
        values = np.array([_number(text, name, where) for text in texts])
        scaled = (values - encoding["mean"]) / encoding["std"]
        return np.column_stack([np.nan_to_num(scaled), np.isnan(values)]).astype(np.float32)
    places = {category: place for place, category in enumerate(encoding["categories"])}
    names = [*map(label_of_cell, texts)]
    if unknown := sorted({*names} - {"", *places}):
        log.warning(
            f"In {where}, the column {name} has {some_of(map(repr, unknown), 5)}, which the "
            "training data does not have. Such cells are treated as missing values. The known "
            f"categories are {some_of(places, 5)}."
        )
    return np.eye(width, dtype=np.float32)[[places.get(name, -1) for name in names]]


def _number(text: str, name: int | str, where: str) -> float:
    if not text or marks_a_gap(text):
        return math.nan
    value = float(text.replace(",", ".")) if is_number(text) else math.inf
    # A comma before three digits could be a decimal comma or a thousands separator.
    if not math.isfinite(value) or re.search(r",\d{3}$", text):
        raise UserError(
            f"The column {name} of {where} holds numbers, but one cell is {text!r:.40}. Write that "
            "as a plain number, or leave the cell empty."
        )
    return value


class Features(FixedField):
    """A field with a feature vector for each sample. Each distinct cell is encoded only once."""

    def __init__(self, columns: Sequence[Cells], encodings: list[Encoding], where: str) -> None:
        super().__init__(range(len(columns[0].places)))
        self.columns, self.encodings = columns, encodings
        pairs = zip(encodings, columns, strict=True)
        self.tables = [encoded(encoding, cells.texts, where) for encoding, cells in pairs]

    @classmethod
    def of_items(cls, items: Sequence[Any], encodings: list[Encoding]) -> Self:
        """Build the field from inputs that are passed in Python as dicts."""
        keys = ["input", *(encoding["name"] for encoding in encodings)]
        for number, item in enumerate(items):
            if not isinstance(item, Mapping) or not item.keys() >= {*keys}:
                raise UserError(
                    f"Input {number} is {item!r:.60}. Give a dict with the keys {keys}."
                )
        places = np.arange(len(items))
        columns = [Cells(places, [as_text(item[key]) for item in items]) for key in keys[1:]]
        return cls(columns, encodings, "the input")

    def read(self, source: int) -> np.ndarray:
        return self._rows(np.array([source]))[0]

    def batch(self, values: StoredValues, rng: np.random.Generator) -> torch.Tensor:
        return torch.from_numpy(self._rows(values.rows))

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 0, is_cheap=True)

    def original(self, source_row: int) -> dict[Any, str]:
        pairs = zip(self.encodings, self.columns, strict=True)
        return {known["name"]: cells.texts[cells.places[source_row]] for known, cells in pairs}

    def _rows(self, rows: np.ndarray) -> np.ndarray:
        pairs = zip(self.tables, self.columns, strict=True)
        return np.hstack([table[cells.places[rows]] for table, cells in pairs])
