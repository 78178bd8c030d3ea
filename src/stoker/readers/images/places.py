"""The keys by which a checkpoint of format 2 knows its images: their paths and sizes."""

import os
from functools import cache

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.images.sources import Files, Source, common_folder
from stoker.readers.images.found import Placed


def places_of(sources: dict[str, Placed], trained_in: str) -> tuple[dict[str, np.ndarray], str]:
    """Each split's keys, and the folder that their paths start from."""
    if "train" in sources:
        folder = _folder_of(*sources["train"])
    else:
        folder = _moved(trained_in, sources["test"][0]) if sources else ""
    return {split: _keys(*placed, folder) for split, placed in sources.items()}, folder


def _names(source: Source, rows: np.ndarray | None) -> list[str]:
    names = map(source.name, range(len(source)) if rows is None else rows)
    if not isinstance(source, Files):
        return list(names)
    real = cache(os.path.realpath)
    return [
        real(name) if os.path.islink(name) else os.path.join(real(folder), file_name)
        for name in names
        for folder, file_name in [os.path.split(name)]
    ]


def _folder_of(source: Source, rows: np.ndarray | None) -> str:
    if not isinstance(source, Files):
        rows = np.array([0, len(source) - 1] if len(source) else [], int)
    return common_folder([*{*map(os.path.dirname, _names(source, rows))}])


def _keys(source: Source, rows: np.ndarray | None, start: str) -> np.ndarray:
    def key(path: str) -> int:
        if not isinstance(source, Files):
            return xxh3_64_intdigest(os.fsencode(path.removeprefix(start)))
        folder, name = os.path.split(path)
        inside = os.fsencode((folder + os.sep).removeprefix(start + os.sep)).replace(b"\\", b"/")
        size = os.path.getsize(path) if os.path.exists(path) else 0
        return xxh3_64_intdigest(os.fsencode(name), size) >> 1 ^ xxh3_64_intdigest(inside)

    return np.fromiter(map(key, _names(source, rows)), np.uint64)


def _moved(folder: str, source: Source) -> str:
    """If the training data has moved, new input may lie in it under a folder of the same name."""
    if not folder or os.path.exists(folder) or not len(source):
        return folder
    name = f"{os.sep}{os.path.basename(folder)}{os.sep}"
    above, found, _ = os.path.realpath(source.name(0)).rpartition(name)
    return above + found[:-1] if found else folder
