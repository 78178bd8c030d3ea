"""What has been found of a dataset's images, before any is opened."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.sources import Files, Source
from stoker.readers.labelling import Part, coded
from stoker.readers.tables.table import Table
from stoker.readers.tree import Tree
from stoker.samples.features import Cells
from stoker.samples.info import LeftOut, Record, fold_numbers, group_hashes


@dataclass
class Listing:
    """One split, as it was found."""

    where: str
    source: Source
    labels: Sequence[str] | None  # None if the split has no labels.
    bad_lines: list[str] = field(default_factory=list)  # Samples that never became a row.
    rows: np.ndarray | None = None  # Those of `source` that have the `labels`, if not all do.
    groups: Sequence[str] | None = None  # Each sample's cell in `group_column`.
    group_column: str = ""
    folds: Sequence[str] | None = None  # Likewise, in `fold_column`.
    fold_column: str = ""
    label_columns: Sequence[str] = ()
    features: dict[int | str, Cells] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)
    has_class_folders: bool = False
    is_list: bool = False
    # Those of a list's files, until they are cached.
    paths: list[str] = field(default_factory=list)
    input_rows: list[tuple[Table, Record]] = field(default_factory=list)  # Of a list to predict on.

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def label_names(self) -> list[str]:
        return list(dict.fromkeys(self.labels or ()))

    def name(self, row: int) -> str:
        return self.source.name(row if self.rows is None else self.rows[row])

    def as_part(self) -> Part:
        """Move the columns into compact arrays, since forked workers would copy lists."""
        codes, labels = coded([""] * len(self) if self.labels is None else self.labels)
        part = Part(where=self.where, codes=codes, labels=labels, name=self.name)
        part.label_columns, part.features = self.label_columns, self.features
        if self.groups is not None:
            part.groups, part.group_column = group_hashes(self.groups), self.group_column
        if self.folds is not None:
            part.folds, part.fold_column = fold_numbers(self.folds), self.fold_column
            part.fold_numbers = np.unique(part.folds[part.folds >= 0]).tolist()
        if self.has_class_folders and isinstance(self.source, Files):
            part.labels_from, classes = "folders", set(labels)
            part.inner_folders = [p for p in self.source.folders if Path(p).parent.name in classes]
        self.labels = None if self.labels is None else ()
        self.groups = self.folds = None
        return part


def share_one_source(listings: dict[str, Listing], tree: Tree | None) -> None:
    """Give all lists of files one sorted source, so that other lists of them share its cache.

    With a `tree`, the source also has the other images of those folders, unless they are most.
    """
    lists = [(listing, listing.paths) for listing in listings.values() if listing.paths]
    for listing in listings.values():
        listing.paths = []
    if "train" not in listings or not lists:
        return
    pool = {path for _, paths in lists for path in paths}
    folders = {path.rpartition(os.sep)[0] for path in pool}
    beside = (path for folder in folders for path in tree.files_under(folder, 0)) if tree else ()
    others = [path for path in beside if path not in pool and suffix_of(path) in SUFFIXES]
    ordered = sorted([*pool, *(others if len(others) <= len(pool) else ())])
    source = Files(ordered)
    for listing, paths in lists:
        listing.source = source
        listing.rows = np.fromiter(map(partial(bisect_left, ordered), paths), np.int64)


@dataclass
class Found:
    """Each split's images and labels. A function from `Locations` to this is a `reader`."""

    name: str
    splits: dict[str, Listing]
    classes: list[str] | None = None  # Only where the data fixes their order.
    sample_note: str | None = None  # Why a generated sample stands in, and how to get real data.
    class_names: dict[str, str] = field(default_factory=dict)  # For numbered labels, in order.
