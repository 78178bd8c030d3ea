"""What is known of some samples apart from their values: their ids, groups and folds."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_intdigest


@dataclass(kw_only=True)
class Origin:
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
