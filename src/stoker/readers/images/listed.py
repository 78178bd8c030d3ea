"""From what an image reader found to the manifest's samples, and the sources that are cached."""

import os
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np

from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.sources import Files, Source
from stoker.readers.images.found import Listing, Placed
from stoker.readers.part import Part, coded
from stoker.readers.tree import Tree
from stoker.samples.origin import fold_numbers, group_hashes


def shared_sources(listings: dict[str, Listing], tree: Tree | None) -> dict[str, Placed]:
    """Lists get one source, in order of path, so that other lists of these images share its cache.

    With a `tree` it holds their folders' other images too, if the lists name half of them or more.
    """
    placed: dict[str, Placed] = {
        s: (listing.source, listing.rows) for s, listing in listings.items()
    }
    lists = {split: listing.paths for split, listing in listings.items() if listing.paths}
    for listing in listings.values():
        listing.paths = []
    if "train" not in listings or not lists:
        return placed
    pool = {path for paths in lists.values() for path in paths}
    folders = {path.rpartition(os.sep)[0] for path in pool}
    beside = (path for folder in folders for path in tree.files_under(folder, 0)) if tree else ()
    others = [path for path in beside if path not in pool and suffix_of(path) in SUFFIXES]
    ordered = sorted([*pool, *(others if len(others) <= len(pool) else ())])
    source = Files(ordered)
    for split, paths in lists.items():
        placed[split] = source, np.fromiter(map(partial(bisect_left, ordered), paths), np.int64)
    return placed


def part_of(listing: Listing, placed: Placed, digests: np.ndarray) -> Part:
    """A split's samples. Their arrays replace the listing's lists, which forked workers copy."""
    codes, labels = coded([""] * len(listing) if listing.labels is None else listing.labels)
    part = Part(
        where=listing.where, codes=codes, labels=labels, name=_namer(*placed), digests=digests
    )
    part.label_columns, part.features = listing.label_columns, listing.features
    if listing.groups is not None:
        part.groups, part.group_column = group_hashes(listing.groups, digests), listing.group_column
    if listing.folds is not None:
        part.folds, part.fold_column = fold_numbers(listing.folds), listing.fold_column
        part.fold_numbers = np.unique(part.folds[part.folds >= 0]).tolist()
    if listing.has_class_folders and isinstance(source := placed[0], Files):
        part.labels_from, classes = "folders", set(labels)
        part.inner_folders = [
            path for path in source.folders if os.path.basename(os.path.dirname(path)) in classes
        ]
    listing.labels = None if listing.labels is None else ()
    listing.groups = listing.folds = None
    return part


def _namer(source: Source, rows: np.ndarray | None) -> Callable[[int], str]:
    return source.name if rows is None else lambda row: source.name(rows[row])
