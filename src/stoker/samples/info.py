"""What is known about samples apart from their values: ids, groups, labels and omissions."""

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
    """One split as the data declares it. Each array has an entry for every sample of it."""

    where: str
    digests: np.ndarray  # Of each sample's inputs. Samples that have the same one are identical.
    keys: np.ndarray | None = None  # What the run's checkpoint knows them by, if not by `digests`.
    groups: np.ndarray | None = None  # A hash of each sample's cell in `group_column`.
    group_column: str = ""
    folds: np.ndarray | None = None  # Each sample's number in `fold_column`, or else -1.
    fold_column: str = ""
    fold_numbers: Sequence[int] = ()  # The different numbers in that column.
    urls: Mapping[str, str] = field(default_factory=dict)  # By the folder that has their copies.

    @property
    def ids(self) -> np.ndarray:
        """What the run's checkpoints know each sample by."""
        return self.digests if self.keys is None else self.keys

    def as_given(self, name: str) -> str:
        """A file's URL if it is the copy of one, and otherwise its name as it is."""
        for folder, url in self.urls.items():
            if name.startswith(folder):
                return url + name.removeprefix(folder).replace(os.sep, "/")
        return name


def group_hashes(groups: Sequence[str], digests: np.ndarray | int = 0) -> np.ndarray:
    """A number for each sample's group. A sample that has no group is one by itself."""
    hashed = (xxh3_64_intdigest(group.encode(errors="replace")) if group else 0 for group in groups)
    hashes = np.fromiter(hashed, np.uint64, len(groups))
    return np.where(hashes == 0, digests, hashes)


def fold_numbers(cells: Sequence[str]) -> np.ndarray:
    """The number in each of a fold column's cells, such as `3` or `fold-3`. With none, it is -1."""
    found = {cell: re.search(r"(^-)?[0-9]{1,9}$", cell) for cell in set(cells)}
    numbers = {cell: max(-1, int(match[0])) if match else -1 for cell, match in found.items()}
    return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells))


@dataclass(frozen=True)
class ModelSpec:
    """What a checkpoint recorded of the data that its model was trained on."""

    classes: list[str]
    preprocessing: dict[str, Any]
    facts: dict[str, Any]

    @property
    def kind(self) -> str:
        """`classes`, `tags` or `values`."""
        return self.facts.get("target_kind", "classes" if self.classes else "values")

    @property
    def names(self) -> list[str]:
        """Of the model's outputs: its classes, its tags or its values."""
        count, columns = self.facts.get("num_outputs", 1), self.preprocessing.get("label_columns")
        if self.classes or len(columns or ()) == count:
            return self.classes or columns or []
        return ["value"] if count == 1 else [f"value_{number}" for number in range(count)]

    @property
    def tag_separator(self) -> str:
        """What joins a sample's tags in a cell: that of the training data, if it had one."""
        return self.preprocessing.get("tag_separator") or "|"

    def label_numbers(self) -> dict[str, int]:
        """A label may be written as it was in training, or as the name that its class was given."""
        by_name = {name: number for number, name in enumerate(self.classes)}
        return by_name | self.preprocessing.get("label_numbers", {})

    def class_labels(self) -> dict[str, str]:
        """For each class's name, its label as the training data wrote it."""
        numbers = self.label_numbers().items()
        return {self.classes[number]: label for label, number in numbers if number != NO_LABEL}


class Record(NamedTuple):
    """One sample of a table: a text, a pair of texts or an image's path, with its label."""

    line: int
    text: str
    pair: str | None
    label: str  # Empty if the table has no labels.
    problem: str | None = None  # A `Reason` if the row is no sample, or else what is wrong with it.
    id: str = ""
    group: str = ""
    fold: str = ""
    features: tuple[str, ...] = ()

    def as_input(self) -> str | tuple[str, str]:
        """The text, or the pair of texts, as a tokenizer or a trained model takes it."""
        return self.text if self.pair is None else (self.text, self.pair)

    def shown(self) -> str:
        return self.text if self.pair is None else f"{self.text} | {self.pair}"


class Reason(StrEnum):
    """Why something is left out. The values are the keys of `data.left_out` in `result.json`."""

    UNREADABLE = "cannot be read"  # This one stops the run, unless data.on_error=skip.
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
    # The rest are ordinary, and get no warning.
    IGNORED_LABEL = "has one of data.ignore_labels"
    NO_SAMPLE = "a file of another kind"
    TITLE = "a title, or a repeat of the header"
    COMMENT = "a comment"
    TOTAL = "a total row"
    HIDDEN = "a hidden or system file"


NO_ROWS = (
    Reason.TITLE,
    Reason.COMMENT,
    Reason.TOTAL,
    Reason.OTHER_SPLIT,
)  # Lines that are no sample.


_ORDINARY = list(Reason)[list(Reason).index(Reason.IGNORED_LABEL) :]


class Omission(NamedTuple):
    """One file or row that is left out."""

    name: str
    reason: str
    detail: str = ""


@dataclass
class LeftOut:
    """A count for each reason, and the names. A huge table names only its first rows."""

    counts: Counter[str] = field(default_factory=Counter)
    listed: list[Omission] = field(default_factory=list)
    limit: float = math.inf  # On the names.

    def add(self, name: object, reason: Reason, detail: str = "", count: int = 1) -> None:
        self.counts[reason.value] += count
        if len(self.listed) < self.limit:
            self.listed.append(Omission(str(name), reason.value, detail))

    def add_row(self, where: str, problem: str) -> None:
        """A record's `problem` is a reason, or else says why the row cannot be read."""
        if isinstance(problem, Reason):
            self.add(where, problem)
        else:
            self.add(where, Reason.UNREADABLE, problem)

    def add_faults(self, lines: Iterable[str]) -> None:
        """Samples that cannot be read, each as `name: cause`."""
        for line in lines:
            name, _, cause = line.partition(": ")
            self.add(name, Reason.UNREADABLE, cause)

    def extend(self, other: "LeftOut") -> None:
        self.counts += other.counts
        self.listed += other.listed

    def faults(self) -> list[str]:
        """A line for each sample that cannot be read."""
        return [f"{o.name}: {o.detail}" for o in self.listed if o.reason == Reason.UNREADABLE]

    def warnings(self) -> list[str]:
        """A line for each reason that may mean that data is lost."""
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
    """Refuse the samples that cannot be read, or warn. `count` is for a list that was cut short."""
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
            "Mend or replace them, or pass data.on_error=skip to go on without them."
        )
    log.warning(f"Skipping {listed}")
