"""Metadata about samples: ids, groups, folds, labels, and the files and rows that are left out."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.samples.labels import NO_LABEL

FAULTS_SHOWN = 50


@dataclass(kw_only=True)
class SampleInfo:
    """The metadata of one split as it was read. Each array has an entry for every sample."""

    where: str
    # A content hash of each sample's inputs. Samples with the same hash are identical.
    digests: np.ndarray
    # The sample ids that the run's checkpoint uses, if they differ from `digests`.
    keys: np.ndarray | None = None
    # A hash of each sample's cell in `group_column`.
    groups: np.ndarray | None = None
    group_column: str = ""
    # Each sample's fold number from `fold_column`, or -1 if it has none.
    folds: np.ndarray | None = None
    fold_column: str = ""
    # The distinct fold numbers in `fold_column`.
    fold_numbers: Sequence[int] = ()
    # Maps each local folder of downloaded files to the URL that they came from.
    urls: Mapping[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> np.ndarray:
        """The id by which the run's checkpoints identify each sample."""
        return self.digests if self.keys is None else self.keys

    def as_given(self, name: str) -> str:
        """Return the URL of a downloaded file. Any other name is returned unchanged."""
        for folder, url in self.urls.items():
            if name.startswith(folder):
                return url + name.removeprefix(folder).replace(os.sep, "/")
        return name


def group_hashes(groups: Sequence[str], digests: np.ndarray | int = 0) -> np.ndarray:
    """Return a hash of each sample's group. A sample with no group gets its entry in `digests`."""
    hashed = (xxh3_64_intdigest(group.encode(errors="replace")) if group else 0 for group in groups)
    hashes = np.fromiter(hashed, np.uint64, len(groups))
    return np.where(hashes == 0, digests, hashes)


def fold_numbers(cells: Sequence[str]) -> np.ndarray:
    """Parse fold numbers from cells such as `3` or `fold-3`. A cell with no number becomes -1."""
    found = {cell: re.search(r"(^-)?[0-9]{1,9}$", cell) for cell in set(cells)}
    numbers = {cell: max(-1, int(match[0])) if match else -1 for cell, match in found.items()}
    return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells))


@dataclass(frozen=True)
class ModelSpec:
    """A checkpoint's description of the data that its model was trained on."""

    classes: list[str]
    preprocessing: dict[str, Any]
    facts: dict[str, Any]

    @property
    def kind(self) -> str:
        """The kind of label: `classes`, `tags` (multi-label) or `values` (regression)."""
        return self.facts.get("target_kind", "classes" if self.classes else "values")

    @property
    def names(self) -> list[str]:
        """The names of the model's outputs, which are classes, tags or regression targets."""
        count, columns = self.facts.get("num_outputs", 1), self.preprocessing.get("label_columns")
        if self.classes or len(columns or ()) == count:
            return self.classes or columns or []
        return ["value"] if count == 1 else [f"value_{number}" for number in range(count)]

    @property
    def tag_separator(self) -> str:
        """The separator between tags in a cell. It is the training data's separator, or `|`."""
        return self.preprocessing.get("tag_separator") or "|"

    def label_numbers(self) -> dict[str, int]:
        """Map each class's name, and its label in the training data, to its class index."""
        by_name = {name: number for number, name in enumerate(self.classes)}
        return by_name | self.preprocessing.get("label_numbers", {})

    def class_labels(self) -> dict[str, str]:
        """Map each class's name to its label as written in the training data."""
        numbers = self.label_numbers().items()
        return {self.classes[number]: label for label, number in numbers if number != NO_LABEL}


class Record(NamedTuple):
    """A sample from a table: a text, a pair of texts or an image's path, with its label."""

    line: int
    text: str
    pair: str | None
    label: str  # Empty if the table has no labels.
    # A `Reason` if the row is not a sample, or a message if the row cannot be read.
    problem: str | None = None
    id: str = ""
    group: str = ""
    fold: str = ""
    features: tuple[str, ...] = ()

    def as_input(self) -> str | tuple[str, str]:
        """Return the text or the pair of texts, as a tokenizer or a trained model takes it."""
        return self.text if self.pair is None else (self.text, self.pair)

    def shown(self) -> str:
        return self.text if self.pair is None else f"{self.text} | {self.pair}"


class Reason(StrEnum):
    """A reason for leaving out a file or a row.

    The values are the keys of `data.left_out` in `result.json`.
    """

    # This reason stops the run, unless data.on_error=skip.
    UNREADABLE = "cannot be read"
    BROKEN_LINK = "a broken link"
    REPEATED_LINK = "a link up the tree, or to what is read already"
    CLOSED_FOLDER = "a folder that cannot be listed"
    UNREAD_TABLE = "a table that is not read"
    UNUSED_SAMPLE = "in no class, list or split that is read"
    OTHER_SPLIT = "marked for a split that comes from elsewhere"
    OTHER_GROUP = "held out with its group, but repeats a training sample"
    TRAINED_ON = "in validation, but the starting checkpoint was trained on it"
    EMPTY = "has nothing to predict on"
    UNUSABLE = "cannot be used"
    # The remaining reasons are ordinary, and cause no warning.
    IGNORED_LABEL = "has one of data.ignore_labels"
    NO_SAMPLE = "a file of another kind"
    TITLE = "a title, or a repeat of the header"
    COMMENT = "a comment"
    TOTAL = "a total row"
    HIDDEN = "a hidden or system file"


# The reasons for lines of a table that are not samples.
NO_ROWS = (Reason.TITLE, Reason.COMMENT, Reason.TOTAL, Reason.OTHER_SPLIT)


_ORDINARY = list(Reason)[list(Reason).index(Reason.IGNORED_LABEL) :]


class Omission(NamedTuple):
    """A file or a row that is left out."""

    name: str
    reason: str
    detail: str = ""


@dataclass
class LeftOut:
    """The files and rows that are left out, with a count for each reason.

    For a huge table, only the first rows are listed by name.
    """

    counts: Counter[str] = field(default_factory=Counter)
    listed: list[Omission] = field(default_factory=list)
    # The maximum number of omissions to list by name.
    limit: float = math.inf

    def add(self, name: object, reason: Reason, detail: str = "", count: int = 1) -> None:
        self.counts[reason.value] += count
        if len(self.listed) < self.limit:
            self.listed.append(Omission(str(name), reason.value, detail))

    def add_row(self, where: str, problem: str) -> None:
        """Add a table row, given the `Reason` or the error message in its `Record.problem`."""
        if isinstance(problem, Reason):
            self.add(where, problem)
        else:
            self.add(where, Reason.UNREADABLE, problem)

    def add_faults(self, lines: Iterable[str]) -> None:
        """Add unreadable samples, each given as a line `name: cause`."""
        for line in lines:
            name, _, cause = line.partition(": ")
            self.add(name, Reason.UNREADABLE, cause)

    def extend(self, other: "LeftOut") -> None:
        self.counts += other.counts
        self.listed += other.listed

    def faults(self) -> list[str]:
        """Return a line `name: cause` for each sample that cannot be read."""
        return [f"{o.name}: {o.detail}" for o in self.listed if o.reason == Reason.UNREADABLE]

    def warnings(self) -> list[str]:
        """Return a warning for each reason that may mean that data is being lost."""
        expected = (Reason.UNREADABLE, *_ORDINARY)
        return [f"Left out {self._line(r)}" for r in self.counts if r not in expected]

    def say_ordinary(self) -> None:
        for reason in self.counts:
            if reason in _ORDINARY and reason != Reason.HIDDEN:
                say("unused", self._line(reason))

    def _line(self, reason: str) -> str:
        count, first = self.counts[reason], [o for o in self.listed if o.reason == reason][:3]
        more = f" and {count - len(first):,} more in left_out.csv" if count > len(first) else ""
        advice = f" {first[0].detail}" if first and first[0].detail else ""
        names = "; ".join(" ".join(omission.name.split())[-90:] for omission in first)
        return f"{count:,} ({reason}): {names}{more}.{advice}"


def report_faults(faults: list[str], skip: bool = False, count: int | None = None) -> None:
    """Raise a `UserError` that lists the unreadable samples, or only warn if `skip` is set.

    `count` is the total number of unreadable samples, if `faults` lists only some of them.
    """
    if not faults:
        return
    count = count or len(faults)
    samples = "1 sample" if count == 1 else f"{count:,} samples"
    lines = [f"{samples} that cannot be read:", *faults[:FAULTS_SHOWN]]
    if count > FAULTS_SHOWN:
        log.debug("\n  ".join(["The unreadable samples:", *faults]))
        lines.append(f"and {count - FAULTS_SHOWN:,} more; a run's log lists {len(faults):,}")
    listed = "\n  ".join(lines)
    if not skip:
        raise UserError(
            f"The data has {listed}\n"
            "Fix or replace them, or pass data.on_error=skip to continue without them."
        )
    log.warning(f"Skipping {listed}")
