"""The field of `data.feature_columns`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from stoker.errors import UserError
from stoker.fields.field import FixedField, StoredValues
from stoker.loading.host import Host
from stoker.loading.settings import Workload
from stoker.samples.features import Cells, Encoding, encoded
from stoker.tables.table import as_text


class Features(FixedField):
    """A row of floats for each sample. Each different cell is encoded once."""

    def __init__(self, columns: Sequence[Cells], encodings: list[Encoding], where: str) -> None:
        super().__init__(range(len(columns[0].places)))
        self.columns, self.encodings = columns, encodings
        pairs = zip(encodings, columns, strict=True)
        self.tables = [encoded(encoding, cells.texts, where) for encoding, cells in pairs]

    @classmethod
    def of_items(cls, items: Sequence[Any], encodings: list[Encoding]) -> Self:
        """From samples that are given in Python."""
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
