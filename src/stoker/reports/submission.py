"""`submission.csv`: predictions in the rows and columns of a competition's sample submission."""

import csv
import io
import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.core.console import log, say
from stoker.core.errors import UserError, some_of
from stoker.core.paths import write_text
from stoker.readers.splits import InputRow
from stoker.readers.tables.rows import read_text
from stoker.reports.files import is_formula, number
from stoker.reports.predictions import Predictions
from stoker.samples.info import ModelSpec
from stoker.samples.labels import is_number, label_of_cell, one_spelling


class Submission:
    """A sample submission: a header, a column of ids, and the columns to fill."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        lines = io.StringIO(read_text(path, encoding).lstrip("\ufeff \n"))
        # Skip the first line if it is Excel's `sep=` hint.
        if not (first := lines.readline()).strip().lower().startswith("sep="):
            lines.seek(0)
        self.source, self.delimiter = path, max(",;\t|", key=first.count)
        try:
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
            rows = [row for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise UserError(f"task.like={path} is not a valid CSV file: {error}.") from error
        self.header, *self.rows = rows or [[]]
        # A spreadsheet may leave empty columns at the end.
        while self.header and not self.header[-1].strip():
            self.header.pop()
        if len(self.header) < 2 or not self.rows:
            raise UserError(
                f"task.like={path} needs a header, and rows with an id and then the columns to "
                "fill. Give the competition's sample_submission.csv."
            )
        [(key, count)] = Counter(row[0].strip() for row in self.rows).most_common(1)
        if count > 1:
            raise UserError(
                f"The first column of task.like={path} has {key!r} {count:,} times. It must hold "
                "the ids, each of them once."
            )

    def write(
        self,
        path: Path,
        inputs: list[InputRow],
        trained: ModelSpec,
        answers: Predictions,
        wants_scores: bool,
    ) -> None:
        """Write a prediction for each row of the sample submission, in the same order.

        An id that has no prediction is an error.
        """
        places = self._places(inputs)
        cells, what = self._cells(trained, answers, wants_scores)
        rows = [[row[0], *cells[at]] for row, at in zip(self.rows, places, strict=True)]
        # A scorer compares cells literally, so cells that look like formulas are not escaped.
        if odd := [c for row in rows for c in row if isinstance(c, str) and is_formula(c)]:
            log.warning(f"Do not open {path} in a spreadsheet, which would run {odd[0]!r}.")
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter, lineterminator="\n").writerows(
            [self.header, *rows]
        )
        write_text(path, text.getvalue())
        say("saved", f"{path}: {len(rows):,} rows, with {what}")
        if unused := len(cells) - len(set(places)):
            log.warning(f"{unused:,} predictions match no id in {self.source.name}.")

    def _places(self, inputs: list[InputRow]) -> list[int]:
        """Return the index of the prediction for each row of the sample submission."""
        ids = [row[0].strip() for row in self.rows]
        by_id: dict[str, list[InputRow]] = defaultdict(list)
        for given in inputs:
            for name in _names_of(given):
                by_id[name].append(given)
        found = [by_id.get(key) or by_id.get(label_of_cell(key), []) for key in ids]
        # The rows of an array are named by their index, so the first row is "0".
        is_table = "line" in inputs[0].keys or inputs[0].name == "0"
        if is_table and not any("id" in given.keys for given in inputs) and len(inputs) == len(ids):
            say(
                "", f"The input has no ids, so its rows are taken to be those of {self.source.name}"
            )
            found = [[given] for given in inputs]

        if missing := [key for key, matches in zip(ids, found, strict=True) if not matches]:
            raise UserError(
                f"The input lacks {len(missing):,} of the ids in {self.source}: "
                f"{some_of(missing, 5)}. Give the whole test set as input=, and for a table name "
                "its data.id_column."
            )
        for key, matches in zip(ids, found, strict=True):
            if len(names := {row.name for row in matches}) > 1:
                raise UserError(
                    f"The id {key} could be {some_of(sorted(names), 2)}. Give only one."
                )
            if matches[0].row is None:
                raise UserError(
                    f"The id {key} has no prediction: {matches[0].skipped}. A submission needs "
                    "every row, so fix that input. The other predictions are in predictions.csv."
                )
        return [matches[0].row or 0 for matches in found]

    def _cells(
        self, trained: ModelSpec, answers: Predictions, wants_scores: bool
    ) -> tuple[list[list[Any]], str]:
        """Return the cells that follow the id for each prediction, and a description of them."""
        columns = self.header[1:]
        scores = answers.scores.reshape(len(answers.scores), -1)
        places, is_one = _outputs_named(columns, trained), len(columns) == 1
        what = "values" if trained.kind == "values" else "probabilities"
        if trained.kind == "values" and places is None and len(columns) == scores.shape[1]:
            is_named = len(trained.preprocessing.get("label_columns", ())) > 1
            places = None if is_named else list(range(len(columns)))
        elif is_one and trained.kind == "classes" and scores.shape[1] == 2:
            if wants_scores or self._has_fractions():
                places = places or [1]
                what = f"the probability of {trained.names[places[0]]!r}"
            else:
                what = "labels (task.scores=all gives a probability instead)"
                return _as_written(answers, trained), what
        elif is_one and trained.kind != "values" and places is None:
            return _as_written(answers, trained), "labels"
        if places is None:
            raise UserError(
                f"{self.source} has the columns {some_of(columns, 8)}, and the model gives "
                f"{some_of(trained.names, 8)}. It needs one column for the label, or a column "
                "named after each of those. The predictions are in predictions.csv."
            )
        return [[*map(number, row)] for row in scores[:, places]], what

    def _has_fractions(self) -> bool:
        cells = (row[1].strip() for row in self.rows if len(row) > 1)
        return any(is_number(cell) and float(cell.replace(",", ".")) % 1 for cell in cells)


def _as_written(answers: Predictions, trained: ModelSpec) -> list[list[Any]]:
    """Return the predicted labels as the training data wrote them, not as the classes' names."""
    written = {number: label for label, number in trained.label_numbers().items()}
    names = [written[number] for number in range(len(answers.names))]
    separator = trained.preprocessing.get("tag_separator") or " "
    return [[label] for label in replace(answers, names=names, separator=separator).labels()]


def _outputs_named(columns: list[str], trained: ModelSpec) -> list[int] | None:
    """Return the index of the output that each column is named after, or None if any has none."""
    known = {name: at for at, name in enumerate(trained.names)}
    known |= {label: at for label, at in trained.label_numbers().items() if label and at >= 0}
    names = [one_spelling(column.strip()) for column in columns]
    return [known[name] for name in names] if known.keys() >= set(names) else None


def _names_of(row: InputRow) -> set[str]:
    """Return the ids by which a sample submission may refer to a row of the input."""
    if "id" in row.keys and not os.path.isabs(str(row.keys["id"])):
        names = {str(row.keys["id"])}
        return names | {label_of_cell(name) for name in names} | _endings(row.name)
    return _endings(str(row.keys.get("id", row.name)))


def _endings(name: str) -> set[str]:
    """Return a path's last one, two and three parts, each with and without the file's suffix."""
    if not os.path.isabs(name) and "://" not in name:
        return set()
    parts = name.replace(os.sep, "/").split("/")
    endings = {"/".join(parts[-count:]) for count in (1, 2, 3)}
    return endings | {os.path.splitext(ending)[0] for ending in endings}
