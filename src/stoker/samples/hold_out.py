"""Choose which samples to hold out for validation, from the settings and a checkpoint's history."""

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
    """Return the split that a name refers to, or None.

    Unless `exactly` is set, names such as `seg_train` and `val2017` are recognised too.
    """
    if exactly:
        return _NAMES.get(name.lower())
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[a-z]+", spaced.replace("t10k", "test").replace("trainval", "train"))
    stems = (re.sub(r"^[xy]|(set|list|data)$", "", word) for word in words)
    splits = {_NAMES[stem] for stem in stems if stem in _NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_held_out_name(name: str) -> bool:
    """Return True if a folder's name means a held-out split, and is unlikely to be a class.

    `valid` and `dev` are not included, because they are plausible class names.
    """
    return name.lower() in ("test", "testing", "val", "validation")


@dataclass(frozen=True)
class Splitter:
    """A rule that chooses the validation samples: a fraction of each class, or one fold."""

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
        """Describe the settings that decide the hold-out, apart from the seed."""
        chosen = (
            f"fold {self.fold} of {self.folds}" if self.folds else f"a share of {self.val_share}"
        )
        return f"{chosen}, by group" if is_grouped else chosen

    def share(self) -> float:
        """Return the approximate fraction of the samples that is held out."""
        return 1 / self.folds if self.folds else self.val_share

    def held(
        self, labels: np.ndarray, units: np.ndarray | None = None, barred: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a Boolean mask of the samples that are held out.

        `units` has a group id or a content hash for each sample. Samples of the same unit stay in
        the same split. `barred` marks the samples of the units that must not be held out.
        """
        barred = np.zeros(len(labels), bool) if barred is None else barred
        if units is None:
            return self._of_rows(labels, barred)
        if not self.folds:
            # If only a few held-out samples have duplicates in training, move them to training. The
            # rest of this seed's hold-out then stays unchanged.
            held = self._of_rows(labels, barred)
            is_divided = is_among(units, units[held]) & ~held
            repeats = held & is_among(units, units[is_divided])
            if repeats.sum() <= 0.05 * held.sum():
                return held & ~repeats
        firsts, numbers = _numbered(units)
        # Stratify each unit by its rarest class, because a split is most likely to lack that class.
        order = np.argsort(np.bincount(labels), kind="stable")
        strata = np.full(len(firsts), len(order))
        np.minimum.at(strata, numbers, np.argsort(order).take(labels))
        if self.folds:
            return self._of_folds(strata, np.bincount(numbers))[numbers] & ~barred
        held = self._of_rows(strata, barred[firsts])
        # If no two units have the same class, nothing was held out. Split without stratifying.
        if self.val_share and not held.any():
            held = self._of_rows(np.zeros_like(strata), barred[firsts])
        is_lost = np.bincount(labels, ~held[numbers]) == 0
        _, first_rows = (
            np.unique(labels, return_index=True) if is_lost.any() else ((), np.empty(0, int))
        )
        held[numbers[first_rows[is_lost[labels[first_rows]]]]] = False
        return held[numbers]

    def among_table_folds(self, folds: Sequence[int], column: str) -> tuple[int, ...]:
        """Return the validation folds among those in a table's fold column.

        The result is the fold `fold` if `self.folds` is set, or else about `val_share` of the
        folds.
        """
        if not self.folds:
            count = min(max(round(len(folds) * self.val_share), 1), len(folds) - 1)
            return tuple(folds[:count])
        if len(folds) != self.folds:
            raise UserError(
                f"data.folds={self.folds}, and the column {column} has {len(folds)} folds. Pass "
                f"data.folds={len(folds)} to use the table's folds, or data.fold_column=false to "
                "assign folds at random."
            )
        return (folds[self.fold],)

    def held_in_piece(self, number: int, start: int, rows: int) -> np.ndarray:
        """Return a mask that holds out a random `val_share` of one piece of a stream.

        A stream is split piece by piece, because its rows are never all in memory.
        """
        count = int((start + rows) * self.val_share) - int(start * self.val_share)
        rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, self.seed, number))
        return rng.permutation(rows) < count

    def held_by_hash(self, units: np.ndarray) -> np.ndarray:
        """Return a mask of the held-out samples, decided only by the hash of each unit.

        This is for a stream that has folds, groups or duplicates.
        """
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
            # Every class keeps at least one training sample.
            if len(rows) > 1:
                count = min(max(round(len(rows) * self.val_share), 1), len(rows) - 1)
                free = rows[~barred[rows]]
                held[rng.choice(free, min(count, len(free)), replace=False)] = True
        return held

    def _of_folds(self, strata: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Assign units to folds round-robin, and return a mask of the held-out fold.

        Units are taken class by class, largest first. scikit-learn's StratifiedGroupKFold is not
        used, because its memory grows with the number of groups times the number of classes.
        """
        assert self.folds
        if len(strata) < self.folds:
            raise UserError(
                f"data.folds={self.folds} needs at least {self.folds} samples or groups, and "
                f"there are {len(strata)}. Ask for fewer folds."
            )
        rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, self.seed))
        order = np.lexsort((rng.permutation(len(strata)), -sizes, strata))
        held = np.zeros(len(strata), bool)
        held[order[self.fold :: self.folds]] = True
        return held


def rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each class's samples."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the same result as `np.isin`, using a third of the memory."""
    found = np.zeros(len(values), bool)
    others = np.sort(others)
    for start in range(0, len(values) if len(others) else 0, 1 << 18):
        part = values[start : start + (1 << 18)]
        found[start : start + len(part)] = (
            others.take(others.searchsorted(part), mode="clip") == part
        )
    return found


def _numbered(units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each unit's first sample, and the unit number of each sample.

    Units are numbered in order of first appearance, so the result does not depend on their names.
    """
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
    """The conventions that Stoker detects in data automatically.

    A stored run keeps the conventions that it started with.
    """

    # A column, or folders among the classes, that mark the splits.
    splits: bool = True
    # Class names that a Parquet file stores for its numbered labels.
    class_names: bool = True
    # Identical samples, which are then kept in the same split.
    copies: bool = True
    # Columns of groups and of folds.
    groups: bool = True
    # Labels that list several tags.
    tags: bool = True


ALL_GUESSES = Guesses()


@dataclass(frozen=True)
class SplitHistory:
    """A checkpoint's record of which samples were in which split. The arrays contain sample ids.

    A new run has the defaults, unless it starts from a checkpoint.
    """

    trained: np.ndarray | None = None
    # The samples that were held out of the training split.
    held: np.ndarray | None = None
    # The samples in the validation and test splits that the user supplied.
    reserved: np.ndarray | None = None
    # The samples that the starting checkpoint was trained on.
    inherited: np.ndarray | None = None
    # A description of the settings that chose the hold-out.
    held_by: str = ""
    # The seed of the hold-out, if it is taken from the starting checkpoint.
    seed: int | None = None
    guesses: Guesses = ALL_GUESSES
    # These two attributes describe how the checkpoint is used, and are not stored.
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
    """The rule that holds out validation samples when the data has no validation split."""

    splitter: Splitter
    seen: SplitHistory
    is_grouped: bool = False
    # The validation folds, if they come from a table's fold column.
    table_folds: tuple[int, ...] | None = None

    def describe(self) -> str:
        """Describe the settings that decide the hold-out, apart from the seed."""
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
        """Return a Boolean mask of the samples that are held out."""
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
        """Return a stored run's hold-out, even if the samples have been reordered or edited."""
        was_held = is_among(keys, held)
        is_new = ~was_held & ~is_among(keys, trained)
        is_on_both_sides = is_among(keys, keys[drawn]) & is_among(keys, keys[~drawn])
        has_moved = (drawn != was_held) & ~is_new & ~is_on_both_sides
        if not has_moved.any() and is_new.mean() < 0.5:
            # No sample has moved, so each edited sample stays in the split that it was in.
            return drawn
        if self.seen.purpose == "resume" and is_new.any() and not is_among(held, keys).all():
            raise UserError(
                f"The run cannot resume: {is_new.sum():,} of its samples are new or have changed, "
                "and some that it held out are gone, so it could train on edited copies of its "
                "validation samples. Restore the data, or start a new run from the weights with "
                "checkpoint=PATH."
            )
        return was_held if was_held.any() else drawn


def nothing_left_to_validate() -> UserError:
    """Return the error for a starting checkpoint that was trained on every validation sample."""
    return UserError(
        "The checkpoint was trained on every sample that this run would validate on, so the "
        "scores would be too high. Pass unseen samples with data.val=PATH, or hold out the same "
        "fold as the checkpoint's run. To train without validation, pass data.val_share=0 and no "
        "validation split."
    )
