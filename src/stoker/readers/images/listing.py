"""The images and labels that a reader has found, before any image is opened."""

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
    """The images and labels of one split, as a reader found them.

    The other attributes are optional, and are described in the class body.

    Args:
        where: The split's location, for messages.
        source: The images, such as `Files(paths)`.
        labels: The label of each image, or None if the split has no labels.

    Example:
        >>> listing = Listing("pets", Files(["pets/1.jpg", "pets/2.jpg"]), ["cat", "dog"])
    """

    where: str
    source: Source
    labels: Sequence[str] | None
    # Samples that could not be listed, each as `name: cause`.
    bad_lines: list[str] = field(default_factory=list)
    # The indices into `source` that `labels` refers to. None means all.
    rows: np.ndarray | None = None
    # Each sample's cell in `group_column`.
    groups: Sequence[str] | None = None
    group_column: str = ""
    # Each sample's cell in `fold_column`.
    folds: Sequence[str] | None = None
    fold_column: str = ""
    label_columns: Sequence[str] = ()
    features: dict[int | str, Cells] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)
    has_class_folders: bool = False
    is_list: bool = False
    # The paths of a list's images, until `share_one_source` has used them.
    paths: list[str] = field(default_factory=list)
    # The rows of a list that is given for prediction.
    input_rows: list[tuple[Table, Record]] = field(default_factory=list)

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
    """Give all lists of image files one sorted source.

    Other lists of the same files can then share its cache. With a `tree`, the source also includes
    the unlisted images in the same folders, unless those are the majority.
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
    """The images and labels of each split. An image reader returns this for a `Locations`.

    Args:
        name: The dataset's name.
        splits: The `Listing` of each split, by the names `train`, `val` and `test`.
        classes: The class names. Give them only if the data fixes their order.
        sample_note: A note on why generated data is used, and how to get real data.
        class_names: The class name for each numbered label, in class order.

    Example:
        >>> found = Found("pets", {"train": Listing("pets", Files(paths), labels)})
    """

    name: str
    splits: dict[str, Listing]
    classes: list[str] | None = None
    sample_note: str | None = None
    class_names: dict[str, str] = field(default_factory=dict)
