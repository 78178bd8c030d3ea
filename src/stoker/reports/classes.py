"""Tables and plots of how well each class, tag or regression target is predicted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stoker.core import console
from stoker.reports.files import Reports, write_columns, write_csv, write_plot, write_reports
from stoker.reports.plots import legible
from stoker.reports.predictions import Predictions

# With more classes than this, a plot's axes do not show the class names.
MAX_NAMED = 120
_OF_TAGS = ("average_precision", "threshold")

MAX_PANELS, MAX_POINTS = 9, 5000


@dataclass(frozen=True)
class ScoreTable:
    """The scores that a module has computed for each class, such as IoU or average precision."""

    names: Sequence[str]
    split: str
    scores: dict[str, np.ndarray]

    def per_class(self) -> dict[str, Any]:
        """Return the `per_class` part of `result.json`, without the scores that are undefined."""
        part: dict[str, Any] = {"split": self.split}
        for score, values in self.scores.items():
            named = zip(self.names, values.tolist(), strict=True)
            part[score] = {name: value for name, value in named if math.isfinite(value)}
        return part

    def columns(self) -> dict[str, list[Any]]:
        """Return the columns of `classes.csv`."""
        return {"class": [*self.names]} | {k: v.tolist() for k, v in self.scores.items()}

    def write(self, folder: Path) -> None:
        write_reports(folder, {"classes.csv": lambda path: write_columns(path, self.columns())})


@dataclass(frozen=True)
class ClassReport:
    """The counts that the per-class tables and plots are made from."""

    names: list[str]
    # The number of samples of each class in the training split. Empty if unknown.
    sizes: list[int]
    # How many samples of each class were seen during training. Empty if nothing was trained.
    drawn: list[int]
    groups: dict[str, list[int]]
    split: str
    # The per-class counts from evaluating `split`. Empty if no split was evaluated.
    counts: dict[str, np.ndarray]

    def per_class(self) -> dict[str, Any]:
        """Return the `per_class` part of `result.json`. Recall covers the classes in the split."""
        part: dict[str, Any] = {}
        if self.counts:
            scored = zip(self.names, self.counts["correct"], self.counts["support"], strict=True)
            recall = {name: float(hits / support) for name, hits, support in scored if support}
            part |= {"split": self.split, "recall": recall}
        for name in filter(self.counts.__contains__, _OF_TAGS):
            part[name] = dict(zip(self.names, self.counts[name].tolist(), strict=True))
        if self.drawn:
            part["drawn"] = dict(zip(self.names, self.drawn, strict=True))
        return part

    def write(self, folder: Path) -> None:
        files: Reports = {"classes.csv": lambda path: write_columns(path, self.columns())}
        if self.sizes and self.drawn:
            files["class_counts.png"] = self._plot_sizes
        if len(self.counts.get("confusion", ())) > 1:
            files |= {"confusion.csv": self._write_confusion, "confusion.png": self._plot_confusion}
        write_reports(folder, files)

    def _write_confusion(self, path: Path) -> None:
        rows = zip(self.names, self.counts["confusion"].tolist(), strict=True)
        header = ["true class, then predicted", *self.names]
        write_csv(path, header, ([name, *row] for name, row in rows))

    def columns(self) -> dict[str, list[Any]]:
        """Return the columns of `classes.csv`."""
        numbers = list(range(len(self.names)))
        group = {label: name for name, labels in self.groups.items() for label in labels}
        columns: dict[str, list] = {
            "number": numbers,
            "class": self.names,
            "group": [group.get(number, "") for number in numbers] if group else [],
            "train_count": self.sizes,
            "drawn": self.drawn,
        }
        if self.counts:
            support, predicted, correct = (
                self.counts[n] for n in ("support", "predicted", "correct")
            )
            with np.errstate(invalid="ignore"):
                scores = {
                    f"{self.split}_count": support,
                    "recall": correct / support,
                    "precision": correct / predicted,
                    "f1": 2 * correct / (support + predicted),
                }
            scores |= {name: self.counts[name] for name in _OF_TAGS if name in self.counts}
            columns |= {name: values.tolist() for name, values in scores.items()}
        return {name: values for name, values in columns.items() if values}

    def _plot_sizes(self, path: Path) -> None:
        order, edges = self._order(), np.arange(len(self.names) + 1) - 0.5
        figure = Figure(figsize=(self._inches(), 4.5), layout="constrained")
        axes = figure.add_subplot()
        sizes, drawn = (100 * np.array(n)[order] / max(1, sum(n)) for n in (self.sizes, self.drawn))
        axes.stairs(sizes, edges, fill=True, color="lightsteelblue", label="in the training split")
        axes.plot(drawn, ".", color="darkred", label="sampled in training")
        axes.set(ylabel="% of samples", xlim=edges[[0, -1]], ylim=(0, None))
        axes.legend()
        self._name_ticks(axes, "x", "class, largest first")
        write_plot(path, figure)

    def _plot_confusion(self, path: Path) -> None:
        order = self._order()
        counts = self.counts["confusion"][np.ix_(order, order)]
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        figure = Figure(figsize=(self._inches() + 1, self._inches()), layout="constrained")
        axes = figure.add_subplot(title=f"{self.split} split")
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, shrink=0.6, label="share of the true class")
        for (row, column), share in np.ndenumerate(shares) if len(order) <= 20 else ():
            if count := counts[row, column]:
                colour = "white" if share > 0.5 else "black"
                axes.text(column, row, count, ha="center", va="center", color=colour, size=7)
        self._name_ticks(axes, "x", "predicted")
        self._name_ticks(axes, "y", "true class")
        write_plot(path, figure)

    def _order(self) -> np.ndarray:
        return np.argsort(-np.array(self.sizes or [0] * len(self.names)), kind="stable")

    def _inches(self) -> float:
        return max(6, 2 + 0.14 * min(len(self.names), MAX_NAMED))

    def _name_ticks(self, axes: Axes, side: str, title: str) -> None:
        axis = axes.xaxis if side == "x" else axes.yaxis
        if len(self.names) <= MAX_NAMED:
            labels, fonts = legible(self.names)
            shown = [labels[number] for number in self._order()]
            axis.set_ticks(
                range(len(shown)), shown, family=fonts, size=9 if len(shown) <= 30 else 7
            )
            axis.set_tick_params(labelrotation=90 * (side == "x"))
            if any(label == f"#{number}" for number, label in enumerate(labels)):
                title += " (no font has these names: see classes.csv)"
        axis.set_label_text(title)


@dataclass(frozen=True)
class ValueReport:
    """The table and plot for regression. `scores` maps each metric to its value for each target."""

    predictions: Predictions
    scores: dict[str, list[float]]
    split: str

    def per_value(self) -> dict[str, Any]:
        """Return the `per_value` part of `result.json`."""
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
