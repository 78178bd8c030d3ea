"""The names that people give to splits, and the one way to make hold-outs and folds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from stoker.errors import UserError
from stoker.seeds import Purpose, seed_for

SPLITS = ("train", "val", "test")
_NAMES = dict.fromkeys(("train", "training"), "train") | dict.fromkeys(("test", "testing"), "test")
_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")


@lru_cache(1024)
def split_named(name: str, *, exactly: bool = False) -> str | None:
    """The split that a name stands for. Unless `exactly`, `seg_train` and `val2017` count too."""
    if exactly:
        return _NAMES.get(name.lower())
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[a-z]+", spaced.replace("t10k", "test").replace("trainval", "train"))
    stems = (re.sub(r"^[xy]|(set|list|data)$", "", word) for word in words)
    splits = {_NAMES[stem] for stem in stems if stem in _NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_held_out_name(name: str) -> bool:
    """Whether a folder of this name is hardly a class. `valid` and `dev` may well be one."""
    return name.lower() in ("test", "testing", "val", "validation")


@dataclass(frozen=True)
class Splitter:
    """Chooses which training rows validate: a share of each class, or one of several folds."""

    val_share: float
    folds: int | None
    fold: int
    seed: int

    def __post_init__(self) -> None:
        if self.fold >= (self.folds or 1):
            raise UserError(
                f"data.fold={self.fold} needs data.folds={self.fold + 1} or more, as the folds "
                "count from 0."
            )

    def describe(self, is_grouped: bool) -> str:
        """The settings that decide the hold-out, apart from the seed."""
        chosen = (
            f"fold {self.fold} of {self.folds}" if self.folds else f"a share of {self.val_share}"
        )
        return f"{chosen}, by group" if is_grouped else chosen

    def share(self) -> float:
        """About how much is held out."""
        return 1 / self.folds if self.folds else self.val_share

    def held(
        self, labels: np.ndarray, units: np.ndarray | None = None, barred: np.ndarray | None = None
    ) -> np.ndarray:
        """Whether each row is held out. Rows that have the same unit stay on one side.

        `barred` marks the rows of the units that may not be held out.
        """
        barred = np.zeros(len(labels), bool) if barred is None else barred
        if units is None:
            return self._of_rows(labels, barred)
        if not self.folds:
            # A few repeats go to training, so that the rest of the seed's hold-out stays as it is.
            held = self._of_rows(labels, barred)
            is_divided = is_among(units, units[held]) & ~held
            repeats = held & is_among(units, units[is_divided])
            if repeats.sum() <= 0.05 * held.sum():
                return held & ~repeats
        firsts, numbers = _numbered(units)
        # A unit counts as one of its rarest class, which is the one that a side could lack.
        order = np.argsort(np.bincount(labels), kind="stable")
        strata = np.full(len(firsts), len(order))
        np.minimum.at(strata, numbers, np.argsort(order).take(labels))
        if self.folds:
            return self._of_folds(strata, np.bincount(numbers))[numbers] & ~barred
        held = self._of_rows(strata, barred[firsts])
        if self.val_share and not held.any():  # No two units are of one class.
            held = self._of_rows(np.zeros_like(strata), barred[firsts])
        is_lost = np.bincount(labels, ~held[numbers]) == 0
        _, first_rows = (
            np.unique(labels, return_index=True) if is_lost.any() else ((), np.empty(0, int))
        )
        held[numbers[first_rows[is_lost[labels[first_rows]]]]] = False
        return held[numbers]

    def among_table_folds(self, folds: Sequence[int], column: str) -> tuple[int, ...]:
        """Which of the folds in a table's column validate: `fold`, or about `val_share` of them."""
        if not self.folds:
            count = min(max(round(len(folds) * self.val_share), 1), len(folds) - 1)
            return tuple(folds[:count])
        if len(folds) != self.folds:
            raise UserError(
                f"data.folds={self.folds}, and the column {column} has {len(folds)} folds. Pass "
                f"data.folds={len(folds)} to use those, or data.fold_column=false to draw others."
            )
        return (folds[self.fold],)

    def held_in_piece(self, number: int, start: int, rows: int) -> np.ndarray:
        """For a stream, whose rows are never all in hand: so many of each piece, by chance."""
        count = int((start + rows) * self.val_share) - int(start * self.val_share)
        rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, self.seed, number))
        return rng.permutation(rows) < count

    def held_by_hash(self, units: np.ndarray) -> np.ndarray:
        """For a stream that has folds, groups or repeats: each unit's hash alone decides."""
        place = (
            (units.astype(np.uint64) ^ self._salt) * np.uint64(0x9E3779B97F4A7C15) >> 11
        ) / 2**53
        return (
            (place * self.folds).astype(int) == self.fold if self.folds else place < self.val_share
        )

    @cached_property
    def _salt(self) -> np.ndarray:
        return seed_for(Purpose.HOLD_OUT, self.seed).generate_state(1, np.uint64)

    def _of_rows(self, labels: np.ndarray, barred: np.ndarray) -> np.ndarray:
        if self.folds:
            return self._of_folds(labels, np.ones(len(labels), np.int8)) & ~barred
        rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, self.seed))
        held = np.zeros(len(labels), bool)
        for rows in rows_by_class(labels) if self.val_share else ():
            if len(rows) > 1:  # Every class keeps at least one row.
                count = min(max(round(len(rows) * self.val_share), 1), len(rows) - 1)
                free = rows[~barred[rows]]
                held[rng.choice(free, min(count, len(free)), replace=False)] = True
        return held

    def _of_folds(self, strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Units are dealt out like cards: class by class, and the largest first.

        scikit-learn's StratifiedGroupKFold needs memory for groups times classes.
        """
        assert self.folds
        if len(strata) < self.folds:
            raise UserError(
                f"data.folds={self.folds} needs as many samples or groups, and there are "
                f"{len(strata)}. Ask for fewer."
            )
        rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, self.seed))
        order = np.lexsort((rng.permutation(len(strata)), -sizes, strata))
        held = np.zeros(len(strata), bool)
        held[order[self.fold :: self.folds]] = True
        return held


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """For each class, the rows that have its label."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`np.isin`, in a third of its memory."""
    found = np.zeros(len(values), bool)
    others = np.sort(others)
    for start in range(0, len(values) if len(others) else 0, 1 << 18):
        part = values[start : start + (1 << 18)]
        found[start : start + len(part)] = (
            others.take(others.searchsorted(part), mode="clip") == part
        )
    return found


def _numbered(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's first row, and each row's unit. Units count in the order of their first rows,
    so that the result does not depend on what they are called."""
    order = np.argsort(units, kind="stable").astype(np.int32)
    ordered = units[order]
    starts = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    del ordered
    firsts = order[starts]
    numbers = np.empty(len(units), np.int32)
    numbers[order] = np.argsort(np.argsort(firsts)).astype(np.int32)[
        np.cumsum(starts, dtype=np.int32) - 1
    ]
    return np.sort(firsts), numbers
