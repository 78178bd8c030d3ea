"""The table of predictions, and the files `predictions.csv` and `predictions.npz`.

`submission.csv`, `mistakes.csv`, `held_out.csv` and the answers of `stoker.load` come from it too.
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

MAX_COLUMNS = 100  # With more classes than this, only the best and the true one's scores are kept.
_TAKEN = ("input", "line", "id", "file", "skipped", "output")  # Names of other columns.


@dataclass(frozen=True)
class Predictions:
    """What a model made of some samples. Every array has a row for each."""

    kind: str
    names: list[str]  # Of the classes, the tags or the values.
    scores: np.ndarray  # Probabilities, or the predicted values.
    thresholds: np.ndarray | float = 0.5  # Of tags.
    separator: str = "|"  # Of tags.
    # These are for samples that have labels, and the last three for classes only.
    rows: Any = None  # In the split.
    truth: Any = None
    guesses: Any = None
    guess_scores: Any = None
    label_scores: Any = None

    def chosen(self) -> list[list[int]]:
        """Each sample's likeliest class, or all the tags that reach their thresholds."""
        if self.kind == "tags":
            return [np.flatnonzero(row).tolist() for row in self.scores >= self.thresholds]
        return self.scores.argmax(axis=1)[:, None].tolist()

    def labels(self) -> list[str]:
        """The names of those, as one cell for each sample."""
        return [self.separator.join(self.names[n] for n in numbers) for numbers in self.chosen()]

    def columns(self, all_scores: bool) -> dict[str, Any]:
        """Those of `predictions.csv`: a label and its score, or a column for each value."""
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
        """How far the model is from each label. It is 0 where the two agree.

        For classes this is the guess's lead over the label, for tags the largest gap to a tag
        that was got wrong, and for values the largest error in standard deviations.
        """
        if self.kind == "classes":
            return self.guess_scores - self.label_scores
        gaps = np.abs(self.scores - self.truth)
        if self.kind == "tags":
            return (gaps * ((self.scores >= self.thresholds) != self.truth)).max(axis=1)
        spread = np.ma.masked_invalid(self.truth).std(axis=0).filled(0)
        return np.nan_to_num(gaps / np.where(spread > 0, spread, 1)).max(axis=1)

    def most_confident_mistakes(self, count: int) -> list[int]:
        """Their places here, from the worst."""
        is_wrong = self.guesses != self.truth if self.kind == "classes" else self.doubt > 0
        wrong = np.flatnonzero(is_wrong)
        return wrong[np.argsort(-self._confidence[wrong], kind="stable")[:count]].tolist()

    def cells(self, at: int) -> tuple[Any, Any, float]:
        """A sample's label, the prediction, and the score of its class or else its `doubt`."""
        truth, scores, score = self.truth[at], self.scores[at], float(self._confidence[at])
        if self.kind == "classes":
            return self.names[truth], self.names[self.guesses[at]], score
        if self.kind == "tags":
            return self._tags(truth), self._tags(scores >= self.thresholds), score
        return _numbers(truth), _numbers(scores), score

    def verdict(self, at: int) -> str:
        """A mistake in words."""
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
    """To as many digits as show how far each is from the truth."""
    with np.errstate(all="ignore"):
        shared = np.nan_to_num(np.log10(np.abs(values / (values - truth)))).clip(0, 11)
    pairs = zip(values.tolist(), (4 + shared).astype(int), strict=True)
    return np.array([float(f"{value:.{digits}g}") for value, digits in pairs])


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
                for index, column in enumerate(values.T):
                    self._columns[f"{name}_{index}"].append((rows, column))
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
