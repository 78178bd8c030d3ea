"""Choose which training samples validate, given the user's settings and a checkpoint's history."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from stoker.core.errors import UserError
from stoker.core.hashing import Purpose, seed_for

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


class Guesses(NamedTuple):
    """The conventions that Stoker recognises in data without being told. A run keeps its own."""

    # A column, or folders among the classes, that mark the splits.
    splits: bool = True
    # Class names that a Parquet file stores for its numbered labels.
    class_names: bool = True
    # Identical samples, which then stay on one side of the hold-out.
    copies: bool = True
    # Columns of groups and of folds.
    groups: bool = True
    # Labels that list several tags.
    tags: bool = True


ALL_GUESSES = Guesses()


@dataclass(frozen=True)
class SplitHistory:
    """What a checkpoint knows of its data. The arrays hold the keys of samples.

    A new run has the defaults, unless it starts from a checkpoint.
    """

    trained: np.ndarray | None = None
    held: np.ndarray | None = None  # Those that were held out of the training split.
    reserved: np.ndarray | None = None  # Those of the user's own validation and test splits.
    inherited: np.ndarray | None = None  # Those that the starting checkpoint was trained on.
    held_by: str = ""  # The settings that chose the hold-out.
    seed: int | None = None  # Of the hold-out, if it is that of the starting checkpoint.
    guesses: Guesses = ALL_GUESSES
    # These two describe how the checkpoint is used, and are not stored.
    purpose: Literal["start", "resume", "score"] = "start"
    preprocessing: dict[str, Any] = field(default_factory=dict)

    def matched_to(self, splits: Mapping[str, Any]) -> Self:
        """Return this history in terms of the ids of samples that have just been read."""
        return self

    def has_lost_track(self, training_ids: np.ndarray | None) -> bool:
        """Return True if the training split's ids can no longer be compared with `trained`."""
        return False

    def for_checkpoint(self) -> dict[str, Any]:
        """Return the arrays and plain values that a checkpoint stores."""
        return {
            k: v for k, v in vars(self).items() if k not in ("guesses", "purpose", "preprocessing")
        }

    @property
    def is_new_run(self) -> bool:
        return self.purpose == "start"


@dataclass(frozen=True)
class HoldOut:
    """Divides a training split that comes with no validation split."""

    splitter: Splitter
    seen: SplitHistory
    is_grouped: bool = False
    table_folds: tuple[int, ...] | None = None  # Those of a table's fold column that validate.

    def describe(self) -> str:
        """The settings that decide it, apart from the seed."""
        if self.table_folds is not None:
            return f"the table's folds {list(self.table_folds)}"
        return self.splitter.describe(self.is_grouped)

    def held(
        self,
        strata: np.ndarray,
        keys: np.ndarray,
        groups: np.ndarray | None = None,
        folds: np.ndarray | None = None,
    ) -> np.ndarray:
        """Whether each sample is held out."""
        seen = self.seen
        if not seen.guesses.copies:
            return self.splitter.held(strata)
        drawn = self._drawn(strata, keys, groups, folds)
        if seen.trained is None or seen.held is None or seen.held_by != self.describe():
            return drawn
        return self._as_stored(drawn, keys, seen.trained, seen.held)

    def _drawn(
        self,
        strata: np.ndarray,
        keys: np.ndarray,
        groups: np.ndarray | None,
        folds: np.ndarray | None,
    ) -> np.ndarray:
        units = groups if self.is_grouped and groups is not None else keys
        barred = np.zeros(len(keys), bool)
        if self.seen.inherited is not None:
            barred = is_among(units, units[is_among(keys, self.seen.inherited)])
        if self.table_folds is not None and folds is not None:
            held = np.isin(folds, self.table_folds) & ~barred
        else:
            held = self.splitter.held(strata, units, barred)
        if barred.any() and self.splitter.share() and not held.any():
            raise nothing_left_to_validate()
        return held

    def _as_stored(
        self, drawn: np.ndarray, keys: np.ndarray, trained: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """A stored run keeps its hold-out, even if its samples were sorted or edited since."""
        was_held = is_among(keys, held)
        is_new = ~was_held & ~is_among(keys, trained)
        is_on_both_sides = is_among(keys, keys[drawn]) & is_among(keys, keys[~drawn])
        has_moved = (drawn != was_held) & ~is_new & ~is_on_both_sides
        if not has_moved.any() and is_new.mean() < 0.5:
            return drawn  # The rows are where they were, so any edited ones keep their side.
        if self.seen.purpose == "resume" and is_new.any() and not is_among(held, keys).all():
            raise UserError(
                f"The run cannot go on: {is_new.sum():,} of its samples are new or have changed, "
                "and some that it held out are gone, so it could train on those in another form. "
                "Restore the data, or start a new run from the weights with checkpoint=PATH."
            )
        return was_held if was_held.any() else drawn


def nothing_left_to_validate() -> UserError:
    """The error for a run whose starting checkpoint has been trained on all that could validate."""
    return UserError(
        "The checkpoint was trained on every sample that this run would validate on, so the "
        "scores would flatter it. Name samples that it has not seen with data.val=PATH, or hold "
        "out the fold that it held out. To validate on nothing, pass data.val_share=0 and no "
        "validation split."
    )
