"""`metrics.csv`, as one unbroken file however often a run is resumed."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from stoker.paths import write_whole


class MetricsFile(Logger):
    """Lightning's CSVLogger starts its file afresh. This keeps the rows before `first_step`."""

    name = version = ""

    def __init__(self, folder: Path, first_step: int = 0) -> None:
        self.path, self.first_step = folder / "metrics.csv", first_step
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {**metrics, "step": step}
        if row.keys() <= set(self._columns):
            with open(self.path, "a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            return
        rows = [*self._rows(), row]
        self._columns = sorted({name for each in rows for name in each})
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        with write_whole(self.path) as whole:
            whole.write(text.getvalue().encode())

    def _rows(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        with open(self.path, encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if None not in (*row, *row.values())]
        # What came after the checkpoint is about to be trained and logged again.
        return rows if self._columns else [r for r in rows if int(r["step"]) < self.first_step]
