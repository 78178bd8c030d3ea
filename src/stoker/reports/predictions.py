"""The table of predictions, and the files `predictions.csv` and `predictions.npz`.

The table is also the source of `submission.csv`, `mistakes.csv`, `held_out.csv`, and the
predictions of a model from `stoker.load`.
"""

import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from stoker.core.paths import write_whole
from stoker.readers.splits import InputRow
from stoker.reports.files import number, write_csv

# With more classes than this, only the scores of the predicted and the true class are kept.
MAX_COLUMNS = 100
# The names of the other columns, which a regression target's column must not reuse.
_TAKEN = ("input", "line", "id", "file", "skipped", "output")


@dataclass(frozen=True)
class Predictions:
    """A model's predictions for some samples. Every array has a row for each sample."""

    kind: str
    # The names of the classes, the tags or the regression targets.
    names: list[str]
    scores: np.ndarray  # Probabilities, or the predicted values.
    # For multi-label classification: each tag's threshold, and the separator between tag names.
    thresholds: np.ndarray | float = 0.5
    separator: str = "|"
    # The rest are set only for labelled samples. The last three are for single-label classes only.
    rows: Any = None  # Each sample's index in its split.
    truth: Any = None
    guesses: Any = None
    guess_scores: Any = None
    label_scores: Any = None

    def chosen(self) -> list[list[int]]:
        """Return each sample's most likely class, or all the tags that reach their thresholds."""
        if self.kind == "tags":
            return [np.flatnonzero(row).tolist() for row in self.scores >= self.thresholds]
        return self.scores.argmax(axis=1)[:, None].tolist()

    def labels(self) -> list[str]:
        """Return the names of the predicted class or tags, as one string for each sample."""
        return [self.separator.join(self.names[n] for n in numbers) for numbers in self.chosen()]

    def columns(self, all_scores: bool) -> dict[str, Any]:
        """Return the columns of `predictions.csv`: a label and its score, or each target."""
        if self.kind == "values":
            names = [f"predicted_{name}" if name in _TAKEN else name for name in self.names]
            return dict(zip(names, self.scores.T, strict=True))
        columns: dict[str, Any] = {"label": self.labels()}
        if self.kind == "classes":
            columns["score"] = self.scores.max(axis=1).tolist()
        named = zip(self.names, self.scores.T, strict=True) if all_scores else ()
        return columns | {f"score_{name}": column for name, column in named}

    @cached_property
    def doubt(self) -> np.ndarray:
        """The disagreement between each prediction and its label, which is 0 if they agree.

        For classification, this is the predicted class's probability minus the true class's. For
        multi-label classification, it is the largest error in probability among the wrong tags. For
        regression, it is the largest error in standard deviations.
        """
        if self.kind == "classes":
            return self.guess_scores - self.label_scores
        gaps = np.abs(self.scores - self.truth)
        if self.kind == "tags":
            return (gaps * ((self.scores >= self.thresholds) != self.truth)).max(axis=1)
        spread = np.ma.masked_invalid(self.truth).std(axis=0).filled(0)
        return np.nan_to_num(gaps / np.where(spread > 0, spread, 1)).max(axis=1)

    def most_confident_mistakes(self, count: int) -> list[int]:
        """Return the indices of up to `count` mistakes, with the most confident first."""
        is_wrong = self.guesses != self.truth if self.kind == "classes" else self.doubt > 0
        wrong = np.flatnonzero(is_wrong)
        return wrong[np.argsort(-self._confidence[wrong], kind="stable")[:count]].tolist()

    def cells(self, at: int) -> tuple[Any, Any, float]:
        """Return a sample's label, its prediction, and the class probability or else `doubt`."""
        truth, scores, score = self.truth[at], self.scores[at], float(self._confidence[at])
        if self.kind == "classes":
            return self.names[truth], self.names[self.guesses[at]], score
        if self.kind == "tags":
            return self._tags(truth), self._tags(scores >= self.thresholds), score
        return _numbers(truth), _numbers(scores), score

    def verdict(self, at: int) -> str:
        """Describe a mistake, as in `cat taken for dog (93.0%)`."""
        label, guess, score = self.cells(at)
        if self.kind == "values":
            return f"{label} taken for {_numbers(_rounded(self.scores[at], self.truth[at]))}"
        return f"{label or 'no tag'} taken for {guess or 'no tag'} ({score:.1%})"

    @property
    def _confidence(self) -> np.ndarray:
        return self.guess_scores if self.kind == "classes" else self.doubt

    def _tags(self, marks: np.ndarray) -> str:
        return self.separator.join(self.names[tag] for tag in np.flatnonzero(marks))


def _numbers(values: np.ndarray) -> str:
    texts = [number(value) or "nan" for value in values]
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"


def _rounded(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Round each value to enough digits to show how far it is from the truth."""
    with np.errstate(all="ignore"):
        shared = np.nan_to_num(np.log10(np.abs(values / (values - truth)))).clip(0, 11)
    pairs = zip(values.tolist(), (4 + shared).astype(int), strict=True)
    return np.array([float(f"{value:.{digits}g}") for value, digits in pairs])


class PredictionsFile:
    """A writer that takes batches of outputs in any order, and writes the samples in order."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path, self.count, self.skipped, self._files = path, 0, 0, files
        self._columns: dict[str, list[tuple[list[int], Any]]] = defaultdict(list)
        self._archive: zipfile.ZipFile | None = None

    def add(self, rows: list[int], outputs: dict[str, Any]) -> None:
        """Add a batch of outputs for the samples at `rows`.

        A number or a text becomes one cell, and a row of numbers becomes several cells. Other
        arrays are saved in the `.npz` file, and their cells contain their keys.
        """
        self.count += len(rows)
        for name, values in outputs.items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                for index, column in enumerate(values.T):
                    self._columns[f"{name}_{index}"].append((rows, column))
            elif isinstance(values, np.ndarray) and values.ndim == 1:
                self._columns["output_0" if name == "output" else name].append((rows, values))
            else:
                cells = [self._cell(f"{name}/{r}", v) for r, v in zip(rows, values, strict=True)]
                self._columns[name].append((rows, cells))

    def write(self, inputs: Iterable[InputRow]) -> list[InputRow]:
        """Write a line for each input, with its name, outputs, keys and any reason for skipping.

        Returns the inputs that were written, because `inputs` may be endless.
        """
        table = np.full((self.count, len(self._columns)), "", object)
        for index, batches in enumerate(self._columns.values()):
            for rows, cells in batches:
                table[rows, index] = np.fromiter(cells, object)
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
        # A dict may contain a detector's boxes, labels and scores, for example.
        if isinstance(value, dict):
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
