"""From what an image reader found to the manifest's samples, and the sources that are cached."""

import os
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.sources import Files, Listing, Source, common_folder
from stoker.samples.manifest import Samples, Seen, coded, group_hashes
from stoker.samples.tree import Tree

Placed = tuple[Source, np.ndarray | None]  # A source, and each sample's row in it if they differ.


def shared_sources(listings: dict[str, Listing], tree: Tree | None) -> dict[str, Placed]:
    """Lists get one source, in order of path, so that other lists of these images share its cache.

    With a `tree` it holds their folders' other images too, if the lists name half of them or more.
    """
    placed: dict[str, Placed] = {s: (own.source, own.rows) for s, own in listings.items()}
    lists = {split: own.paths for split, own in listings.items() if own.paths}
    for listing in listings.values():
        listing.paths = []
    if "train" not in listings or not lists:
        return placed
    pool = {path for paths in lists.values() for path in paths}
    folders = {path.rpartition(os.sep)[0] for path in pool}
    beside = (path for own in folders for path in tree.files_under(own, 0)) if tree else ()
    others = [path for path in beside if path not in pool and suffix_of(path) in SUFFIXES]
    ordered = sorted([*pool, *(others if len(others) <= len(pool) else ())])
    source = Files(ordered)
    for split, paths in lists.items():
        placed[split] = source, np.fromiter(map(partial(bisect_left, ordered), paths), np.int64)
    return placed


def samples_of(
    listings: dict[str, Listing], sources: dict[str, Placed], seen: Seen | None
) -> tuple[dict[str, Samples], str]:
    """Each split's samples, and the folder that the paths in their keys start from."""
    if "train" in listings:
        source, rows = sources["train"]
        folder = source.folder(rows) if isinstance(source, Files) else _folder_of_store(source)
    else:
        folder = _trained_folder(seen, sources["test"][0]) if seen and sources else ""
    keys: dict[int, np.ndarray] = {}
    parts = {}
    for split, listing in listings.items():
        source, rows = sources[split]
        if id(source) not in keys:
            keys[id(source)] = _keys(source, folder)
        own = keys[id(source)] if rows is None else keys[id(source)][rows]
        codes, labels = coded([""] * len(listing) if listing.labels is None else listing.labels)
        parts[split] = Samples(listing.where, codes, labels, _namer(source, rows), own)
        parts[split].label_columns = listing.label_columns
        if listing.groups is not None:
            parts[split].groups = group_hashes(listing.groups, own)
            parts[split].group_column = listing.group_column
        if listing.has_class_folders and isinstance(source, Files):
            parts[split].labels_from = "folders"
            classes = set(labels)
            parts[split].inner_folders = [
                path
                for path in source.folders()
                if os.path.basename(os.path.dirname(path)) in classes
            ]
        # The arrays replace these lists, which forked workers would copy.
        listing.labels, listing.groups = None if listing.labels is None else (), None
    return parts, folder


def _namer(source: Source, rows: np.ndarray | None) -> Callable[[int], str]:
    return source.name if rows is None else lambda row: source.name(rows[row])


def _keys(source: Source, folder: str) -> np.ndarray:
    """A hash of each image's path from `folder`, so that it holds when the data is moved."""
    if isinstance(source, Files):
        return source.keys(folder)
    names = (source.name(row).removeprefix(folder) for row in range(len(source)))
    return np.fromiter(map(xxh3_64_intdigest, map(os.fsencode, names)), np.uint64, len(source))


def _folder_of_store(source: Source) -> str:
    ends = [source.name(row) for row in {0, len(source) - 1} if len(source)]
    return common_folder([*map(os.path.dirname, ends)])


def _trained_folder(seen: Seen, source: Source) -> str:
    """If the training data has moved, new input may lie in it under a folder of the same name."""
    if not seen.folder or os.path.exists(seen.folder) or not len(source):
        return seen.folder
    name = f"{os.sep}{os.path.basename(seen.folder)}{os.sep}"
    above, found, _ = os.path.realpath(source.name(0)).rpartition(name)
    return above + found[:-1] if found else seen.folder
