"""What the stores of images share: finding their splits, their columns and their class names."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from stoker.errors import UserError, some_of
from stoker.readers.classfile import named_classes
from stoker.readers.images.listing import Found, Listing
from stoker.readers.layout import Locations
from stoker.samples.labels import is_tag_set, one_spelling, order_classes, tag_set, tags_in
from stoker.samples.left_out import LeftOut, Reason
from stoker.samples.splitter import SPLITS, split_named

Column = Callable[[str], list[str]]  # Reads a store's field, dataset or keys of that name.


def with_columns(
    listing: Listing, split: str, column: Column, locations: Locations, stores: list[str]
) -> dict[str, Listing]:
    """A store's split, with its groups. With `data.split_column`, the splits that are in it."""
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
    """The one store at a place, or an error if there are several."""
    if len(paths) > 1:
        raise UserError(
            f"Each of {some_of(paths)} could be the {split} split. Name it with data.{split}=PATH."
        )
    return paths[0]


def found_in(locations: Locations, splits: dict[str, Listing], beside: Path) -> Found:
    """With the names from `classes.txt`, if that is in data.root or `beside` the stores."""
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
