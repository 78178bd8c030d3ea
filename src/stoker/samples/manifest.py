"""The manifest: what samples exist, what they are labelled, and where each one went.

Every kind of data lists its samples here, split by split as they were declared. The manifest
numbers the labels, makes the hold-out, and has `checks.py` look at the outcome.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.errors import UserError, some_of
from stoker.samples.digests import digest_of
from stoker.samples.hold_out import HoldOut, nothing_left_to_validate
from stoker.samples.left_out import LeftOut, Reason
from stoker.samples.splitter import is_among
from stoker.samples.targets import Targets


@dataclass
class Part:
    """One declared split, as arrays with an entry for each sample."""

    where: str
    codes: np.ndarray  # Each sample's label, as a place in `labels`.
    labels: list[str]  # As they were written. An empty one means that there is none.
    name: Callable[[int], str]  # A sample's path, or its text.
    digests: np.ndarray  # Of each sample's inputs. Samples that have the same one are identical.
    places: np.ndarray | None = None  # What a checkpoint of format 2 knows them by, if not that.
    groups: np.ndarray | None = None  # A hash of each sample's cell in `group_column`.
    group_column: str = ""
    folds: np.ndarray | None = None  # Each sample's number in `fold_column`, or else -1.
    fold_column: str = ""
    label_columns: Sequence[str] = ()  # Their names, if the samples come with a header.
    labels_from: Literal["folders", "first words", ""] = ""
    inner_folders: list[str] = field(default_factory=list)  # Those inside its class folders.
    used: np.ndarray | None = None  # Whether each sample is, once any has been left out.
    whole_counts: dict[str, int] | None = None  # Of a stream, whose arrays hold only its start.

    # A digest of what these arrays lack: the rest of a stream, or an array of tags or values.
    further: str = ""

    @property
    def keys(self) -> np.ndarray:
        """What the run's checkpoints know each sample by."""
        return self.digests if self.places is None else self.places

    def digest(self) -> str:
        """That of the samples in their order, with their targets, groups and folds."""
        columns = self.digests, self.codes, self.groups, self.folds, self.used
        return digest_of(*columns, "\n".join(self.labels), self.label_columns, self.further)

    def rows(self) -> np.ndarray:
        return np.arange(len(self.codes)) if self.used is None else np.flatnonzero(self.used)

    def of_used(self, values: np.ndarray) -> np.ndarray:
        return values if self.used is None else values[self.used]

    def counts(self) -> dict[str, int]:
        """How many of the used samples have each label."""
        if self.whole_counts is not None:
            return self.whole_counts
        counts = np.bincount(self.of_used(self.codes), minlength=len(self.labels)).tolist()
        return {label: count for label, count in zip(self.labels, counts, strict=True) if count}

    def leave_out(self, rows: np.ndarray | list[int]) -> None:
        if len(rows):
            self.used = np.ones(len(self.codes), bool) if self.used is None else self.used
            self.used[rows] = False


class Selection(NamedTuple):
    """A split as it is served: some rows of a declared one, and the number of each one's label."""

    source: str
    rows: np.ndarray
    labels: np.ndarray


@dataclass
class Manifest:
    """A dataset's samples, and everything under its root that is not one."""

    parts: dict[str, Part]
    left_out: LeftOut = field(default_factory=LeftOut)
    folder: str = ""  # Where the paths in the samples' `places` start.
    doubts: list[str] = field(default_factory=list)  # Of the readers, on what they made of a file.

    def ignore(self, labels: Collection[str]) -> None:
        """Leave out the samples that have one of these labels."""
        for part in self.parts.values():
            codes = [code for code, label in enumerate(part.labels) if label in labels]
            rows = np.flatnonzero(np.isin(part.codes, codes)) if codes else np.empty(0, int)
            self._leave_out(part, rows, Reason.IGNORED_LABEL)
            if part.whole_counts is not None:
                ignored = sum(part.whole_counts.pop(label, 0) for label in labels)
                self.left_out.counts += {Reason.IGNORED_LABEL.value: ignored - len(rows)}

    def leave_out_of_validation(self, trained: np.ndarray) -> None:
        """Leave these keys out of a validation split that the data has."""
        if part := self.parts.get("val"):
            rows = part.rows()
            is_trained = is_among(part.keys[rows], trained)
            if is_trained.all():
                raise nothing_left_to_validate()
            self._leave_out(part, rows[is_trained], Reason.TRAINED_ON)

    def split(self, targets: Targets, hold_out: HoldOut) -> dict[str, Selection]:
        """The splits that are served. If none validates, one is held out of training."""
        splits = {}
        for name, part in self.parts.items():
            numbers = np.array([targets.numbers.get(label, 0) for label in part.labels], np.int64)
            splits[name] = Selection(name, part.rows(), numbers[part.of_used(part.codes)])
        if "train" in splits and "val" not in splits:
            _, rows, labels = splits.pop("train")
            part = self.parts["train"]
            strata = labels if targets.table is None else targets.table.strata()[labels]
            groups, folds = (
                None if c is None else part.of_used(c) for c in (part.groups, part.folds)
            )
            keys = part.of_used(part.keys)
            held = hold_out.held(strata, keys, groups, folds)
            kept = ~held
            if hold_out.is_grouped:
                repeats = held & is_among(keys, keys[kept])
                self._leave_out(part, rows[repeats], Reason.OTHER_GROUP)
                held &= ~repeats
            splits = {"train": Selection("train", rows[kept], labels[kept]), **splits}
            splits["val"] = Selection("train", rows[held], labels[held])
        return {name: split for name, split in splits.items() if len(split.rows)}

    def keys_of(self, split: Selection) -> np.ndarray:
        return self.parts[split.source].keys[split.rows]

    def _leave_out(self, part: Part, rows: Iterable[int], reason: Reason) -> None:
        rows = list(rows)
        for row in rows:
            self.left_out.add(part.name(row)[-200:], reason)
        part.leave_out(rows)


def coded(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each label as a place in a list of the different ones, and that list."""
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(places.__getitem__, labels), np.int32, len(labels)), list(places)


def group_hashes(groups: Sequence[str], keys: np.ndarray) -> np.ndarray:
    """A number for each sample's group. One that has none is a group by itself."""
    hashes = [xxh3_64_intdigest(group.encode(errors="replace")) if group else 0 for group in groups]
    own = np.array(hashes, np.uint64)
    return np.where(own == 0, keys, own)


def fold_numbers(cells: Sequence[str]) -> np.ndarray:
    """The number in each of a fold column's cells, such as `3` or `fold-3`. With none, it is -1."""
    found = {cell: re.search(r"(^-)?[0-9]{1,9}$", cell) for cell in set(cells)}
    numbers = {cell: max(-1, int(match[0])) if match else -1 for cell, match in found.items()}
    return np.fromiter(map(numbers.__getitem__, cells), np.int64, len(cells))


def refuse_lost_classes(before: Collection[str], part: Part) -> None:
    """`before` are the labels that training had until its unreadable samples were left out."""
    if lost := sorted(set(before) - part.counts().keys()):
        raise UserError(
            f"No readable training image is left for {some_of(lost)}. "
            "Replace the images, or remove the class."
        )
