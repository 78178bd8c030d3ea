"""Code that the image stores share: open handles, splits, columns and class names."""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from stoker.cache.stamps import stamp
from stoker.core.errors import UserError, some_of
from stoker.readers.folders import named_classes
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Locations
from stoker.samples.hold_out import SPLITS, split_named
from stoker.samples.info import LeftOut, Reason
from stoker.samples.labels import is_tag_set, one_spelling, order_classes, tag_set, tags_in

# A function that reads a named field, dataset or set of keys from a store.
Column = Callable[[str], list[str]]


class Handle:
    """A handle to a store, which each process opens on first use. Pickling omits the open store."""

    def __init__(self, path: Path, open_store: Callable[[Path], Any]) -> None:
        self.path, self.open_store, self.version = path, open_store, stamp([path])
        self._held: _Held | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def get(self) -> Any:
        if self._held is None or not self._held.close.alive:
            with _lock:
                # LMDB lets a process open a file only once, so all readers of a file share a
                # handle.
                held, version = _open.get(self.path), self.version
                if held and held.version != version:
                    held.close()
                if not held or not held.close.alive:
                    held = _open[self.path] = _Held(self.open_store(self.path), version)
                self._held = held
        return self._held.store


class _Held:
    def __init__(self, store: Any, version: str) -> None:
        self.store, self.version, self.close = store, version, weakref.finalize(self, store.close)


def _forget_handles() -> None:
    """Close inherited handles, because a forked worker must not read through its parent's."""
    global _lock
    _lock = threading.Lock()
    for held in list(_open.values()):
        held.close()


_lock = threading.Lock()


_open: weakref.WeakValueDictionary[Path, _Held] = weakref.WeakValueDictionary()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_handles)


def with_columns(
    listing: Listing, split: str, column: Column, locations: Locations, stores: list[str]
) -> dict[str, Listing]:
    """Add the group and fold columns to a store's listing, and return the listing by split.

    With `data.split_column`, the training store is divided into the splits that the column marks.
    """
    keys = locations.sniffer
    if keys.group_column not in (None, False) and split != "test":
        listing.group_column = str(keys.group_column)
        listing.groups = column(listing.group_column)
    if keys.fold_column not in (None, False) and split == "train":
        listing.fold_column = str(keys.fold_column)
        listing.folds = column(listing.fold_column)
    if keys.split_column in (None, False) or split != "train":
        return {split: listing}
    marks = column(str(keys.split_column))
    if odd := sorted({mark for mark in marks if not split_named(mark)}):
        raise UserError(
            f"In {listing.where}, the splits {some_of(odd, 5)} are not train, val or test."
        )
    splits = {}
    for name in SPLITS:
        rows = [row for row, mark in enumerate(marks) if split_named(mark) == name]
        if name != "train" and name in stores:
            for row in rows:
                listing.left_out.add(listing.source.name(row), Reason.OTHER_SPLIT)
            continue
        cells = {key: getattr(listing, key) for key in ("labels", "groups", "folds")}
        cells = {key: column and [column[row] for row in rows] for key, column in cells.items()}
        splits[name] = replace(listing, rows=np.array(rows, np.int64), **cells)
        splits[name].left_out = listing.left_out if name == "train" else LeftOut()
    return splits


def only_store(paths: list[Path], split: str) -> Path:
    """Return the only store of a split, or raise an error if there are several."""
    if len(paths) > 1:
        raise UserError(
            f"Each of {some_of(paths)} could be the {split} split. Name it with data.{split}=PATH."
        )
    return paths[0]


def found_in(locations: Locations, splits: dict[str, Listing], beside: Path) -> Found:
    """Check the labels of the stores' splits, and return the splits as `Found`.

    Class names are read from `classes.txt`, if that file is in `data.root` or in the folder
    `beside`.
    """
    name = locations.dataset_name()
    for split, listing in splits.items():
        if split == "test" and set(listing.labels or ()) <= {"", "-1"} - set(
            splits["train"].labels or ()
        ):
            listing.labels = None
        elif listing.labels and "" in listing.labels and locations.sniffer.targets != "tags":
            row = listing.labels.index("")
            sample = listing.source.name(row if listing.rows is None else listing.rows[row])
            raise UserError(
                f"{sample} has no label. Give it one, or check the keys of data.reader."
            )
    files = [folder / "classes.txt" for folder in (locations.root, beside) if folder]
    class_file = next(filter(os.path.isfile, files), None)
    if not class_file or locations.sniffer.targets == "values":
        return Found(name, splits)
    locations.tree.take([class_file])
    train, separator = splits["train"], locations.sniffer.tag_separator
    used = {tag for label in train.label_names() for tag in tags_in(label, separator)}
    labels = order_classes(used, train.where, "Check the labels.")
    names = named_classes(labels, class_file, None, "remove that file")

    def named(label: str) -> str:
        tags = [names.get(one_spelling(tag), tag) for tag in tags_in(label, separator)]
        return tag_set(tags) if separator or is_tag_set(label) else "".join(tags)

    for listing in splits.values():
        if listing.labels is not None:
            listing.labels = [*map(cache(named), listing.labels)]
    return Found(name, splits, list(names.values()))
