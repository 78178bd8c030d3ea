"""`metrics.csv`, as one unbroken file however often a run is resumed."""

import csv
import io
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from stoker.console import log
from stoker.errors import UserError
from stoker.paths import reason, write_text


class MetricsFile(Logger):
    """Lightning's CSVLogger starts its file afresh. This keeps the rows before `first_step`.

    Excel locks a file that it shows, so rows that cannot be written wait for the next try.
    """

    name = version = ""

    def __init__(self, folder: Path, first_step: int = 0) -> None:
        self.path, self.spare = folder / "metrics.csv", folder / "metrics-new.csv"
        # What came after the checkpoint is about to be trained and logged again.
        self._rows = self._rows_before(first_step) if first_step else []
        self._columns: list[str] = []  # Those of the file, while only the last row is not in it.
        self._is_behind = False

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        cells = {name: score if score == score else "" for name, score in metrics.items()}
        self._rows.append({**cells, "step": step})
        self._write()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_behind:
            self._write()
        if self._is_behind:
            with suppress(OSError):
                write_text(self.spare, _as_csv(self._rows, self._all_columns(), header=True))
                log.warning(f"{self.path} still cannot be written. Its rows are in {self.spare}.")

    def _write(self) -> None:
        try:
            if self._rows[-1].keys() <= set(self._columns):
                self._append(_as_csv(self._rows[-1:], self._columns, header=False))
            else:
                self._append("")  # A locked file fails here at once, and so holds up no step.
                self._columns = self._all_columns()
                write_text(self.path, _as_csv(self._rows, self._columns, header=True))
                self.spare.unlink(missing_ok=True)
        except OSError as error:
            if not self._is_behind:
                cause = reason(error)
                log.warning(f"{self.path} cannot be written: {cause}. It catches up once it can.")
            self._columns, self._is_behind = [], True
        else:
            self._is_behind = False

    def _append(self, text: str) -> None:
        with open(self.path, "ab", buffering=0) as file:
            start, left = file.tell(), text.encode()
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError:
                file.truncate(start)  # Half a number would pass for a whole one.
                raise

    def _all_columns(self) -> list[str]:
        return sorted({name for row in self._rows for name in row})

    def _rows_before(self, step: int) -> list[dict[str, Any]]:
        path = self.spare if self.spare.exists() else self.path
        try:
            with open(path, encoding="utf-8-sig", newline="") as file:
                rows = [row for row in csv.DictReader(file) if None not in (*row, *row.values())]
            return [row for row in rows if int(row["step"]) < step]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"{path} cannot be read: {error!r}. Close any program that has it open, or if it "
                "was edited, move it out of the run folder."
            ) from error


def _as_csv(rows: list[dict[str, Any]], columns: list[str], header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
