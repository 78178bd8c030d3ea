"""`predictions.csv`, and beside it `predictions.npz` for outputs that no cell can hold."""

import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from stoker.data.splits import InputRow
from stoker.paths import write_whole
from stoker.reports.tables import write_csv


class PredictionsFile:
    """Takes batches of outputs in any order, and writes a row for each sample, in order."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path, self.count, self.skipped, self._files = path, 0, 0, files
        self._columns: dict[str, list[tuple[list[int], Any]]] = defaultdict(list)
        self._archive: zipfile.ZipFile | None = None

    def add(self, rows: list[int], outputs: dict[str, Any]) -> None:
        """A number or a text is a cell, a row of numbers is several, and the rest are arrays."""
        self.count += len(rows)
        for name, values in outputs.items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                for number, column in enumerate(values.T):
                    self._columns[f"{name}_{number}"].append((rows, column))
            elif isinstance(values, np.ndarray) and values.ndim == 1:
                self._columns["output_0" if name == "output" else name].append((rows, values))
            else:
                cells = [self._cell(f"{name}/{r}", v) for r, v in zip(rows, values, strict=True)]
                self._columns[name].append((rows, cells))

    def write(self, inputs: Iterable[InputRow]) -> list[InputRow]:
        """A line for each of `inputs`: its name, its outputs, its keys, and why it was skipped.

        This returns those that it took, as `inputs` may go on for ever.
        """
        table = np.full((self.count, len(self._columns)), "", object)
        for number, batches in enumerate(self._columns.values()):
            for rows, cells in batches:
                table[rows, number] = np.fromiter(cells, object)
        lines = list(
            takewhile(lambda line_of: line_of.row is None or line_of.row < self.count, inputs)
        )
        self.skipped = sum(given.row is None for given in lines)
        keys = [
            *dict.fromkeys(key for given in lines for key in given.keys if key not in self._columns)
        ]
        nothing, last = [""] * len(self._columns), ["skipped"] if self.skipped else []

        def line(line_of: InputRow) -> list[Any]:
            outputs = nothing if line_of.row is None else table[line_of.row]
            why = [str(line_of.skipped)] if last else []
            return [line_of.name, *outputs, *(line_of.keys.get(key, "") for key in keys), *why]

        write_csv(self.path, ["input", *self._columns, *keys, *last], map(line, lines))
        return lines

    def _cell(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):  # Such as a detector's boxes, labels and scores.
            return " ".join(str(self._cell(f"{key}/{k}", v)) for k, v in value.items())
        if not isinstance(value, np.ndarray):
            return str(value) if isinstance(value, list) else value
        if not value.ndim:
            return value[()]
        if self._archive is None:
            file = self._files.enter_context(write_whole(self.path.with_suffix(".npz")))
            self._archive = self._files.enter_context(zipfile.ZipFile(file, "w"))
        with self._archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)
        return key
