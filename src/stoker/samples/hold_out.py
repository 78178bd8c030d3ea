"""Which training samples validate, given the user's settings and what a checkpoint has seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from stoker.errors import UserError
from stoker.samples.splitter import Splitter, is_among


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
class Seen:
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
    seen: Seen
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
