"""How well each value is predicted: a table, and a plot of predictions against the truth."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from stoker import console
from stoker.reports.files import write_plot, write_reports
from stoker.reports.fonts import legible
from stoker.reports.predictions import Predictions
from stoker.reports.tables import write_columns

MAX_PANELS, MAX_POINTS = 9, 5000


@dataclass(frozen=True)
class ValueReport:
    """`scores` has a number for each value, by the name of the score."""

    predictions: Predictions
    scores: dict[str, list[float]]
    split: str

    def per_value(self) -> dict[str, Any]:
        """The `per_value` part of `result.json`."""
        names = self.predictions.names
        by_score = {key: dict(zip(names, each, strict=True)) for key, each in self.scores.items()}
        return {"split": self.split, **by_score}

    def columns(self) -> dict[str, list[Any]]:
        return {"value": self.predictions.names, **self.scores}

    def write(self, folder: Path) -> None:
        files = {"values.csv": lambda path: write_columns(path, self.columns())}
        write_reports(folder, {**files, "values.png": self._plot})

    def _plot(self, path: Path) -> None:
        table = self.predictions
        names, fonts = legible(table.names[:MAX_PANELS])
        across, some = min(3, len(names)), slice(None, None, 1 + len(table.rows) // MAX_POINTS)
        down = math.ceil(len(names) / across)
        figure = Figure(figsize=(4.5 * across, 4.5 * down), layout="constrained")
        for at, name in enumerate(names):
            axes = figure.add_subplot(down, across, at + 1)
            truth, predicted = table.truth[some, at], table.scores[some, at]
            axes.plot(truth, predicted, ".", alpha=0.25 if len(truth) > 300 else 0.7)
            axes.axline((predicted[0], predicted[0]), slope=1, color="grey", linestyle=":")
            mae, spearman = (console.figure(self.scores[key][at]) for key in ("mae", "spearman"))
            figures = f"MAE {mae}, Spearman {spearman}"
            axes.set_title(f"{name}: {figures}", family=fonts, size=10)
            axes.set(xlabel=f"true, in the {self.split} split", ylabel="predicted")
        write_plot(path, figure)
