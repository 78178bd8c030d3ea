"""Give a dataset its validation split, with no leak from training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import numpy as np
from annotated_types import Ge, Lt

from stoker.console import say
from stoker.data.splits import Splits
from stoker.errors import Ambiguous, UserError, some_of
from stoker.fields.samples import Samples
from stoker.samples.hold_out import HoldOut, nothing_left_to_validate
from stoker.samples.left_out import Reason
from stoker.samples.origin import Origin
from stoker.samples.splitter import Splitter, is_among

# The types of data.val_share, data.folds and data.fold.
Share = Annotated[float, Ge(0), Lt(1)]
Folds = Annotated[int, Ge(2)] | None
Fold = Annotated[int, Ge(0)]
SPLIT_KEYS = {"val_share": Share, "folds": Folds, "fold": Fold}


def hold_out(splits: Splits, val_share: Share = 0.1, folds: Folds = None, fold: Fold = 0) -> None:
    """If the data has no validation split, take `val_share` of each class out of training for one.

    With `folds`, one of them validates, whether the data has such a split or not. Identical
    samples stay on one side, as do groups, and a table's own folds are obeyed. A resumed run keeps
    its hold-out, and nothing validates that a starting checkpoint was trained on.
    """
    seed, seen = splits.context.seed, splits.context.seen
    # A starting checkpoint that does not list its samples lends its seed to the hold-out.
    splitter = Splitter(val_share, folds, fold, seed if seen.seed is None else seen.seed)
    if "train" not in splits:
        return
    if folds and "val" in splits:
        val, detail = splits.pop("val"), "With data.folds, a fold of the training data validates."
        splits.left_out.add(val.origin.where, Reason.OTHER_SPLIT, detail, count=len(val))
    if "val" in splits:
        _leave_out_inherited(splits)
        return

    whole = splits["train"]
    splits.hold_out = chosen = _choose(splits, splitter)
    splits["train"], val, repeats = whole.divided(chosen)
    for row in repeats:
        splits.left_out.add(whole.name(row)[-200:], Reason.OTHER_GROUP)
    if len(val):
        splits["val"] = val
        _leave_out_inherited(splits)
    if splitter.share() and (comparable := whole.comparable()) is not None:
        splits.findings.note("splits", _check(splits, chosen, comparable))


def _choose(splits: Splits, splitter: Splitter) -> HoldOut:
    """Whether the table's folds decide, or groups, or samples one by one."""
    seen, origin = splits.context.seen, splits["train"].origin
    chosen = HoldOut(splitter, seen, splits.has_typed_groups)
    if not splitter.share():
        return chosen
    if splits.has_typed_groups and origin.groups is None:
        raise UserError(f"{origin.where} has no columns, so data.group_column cannot apply.")
    if not seen.guesses.groups:
        return chosen
    if len(origin.fold_numbers) > 1:
        numbers = splitter.among_table_folds(origin.fold_numbers, origin.fold_column)
        say(
            "split",
            f"fold {', '.join(map(str, numbers))} of the column {origin.fold_column} validates; "
            "data.fold_column=false draws a split instead",
        )
        return replace(chosen, is_grouped=False, table_folds=numbers)
    if origin.groups is None or splits.has_typed_groups:
        return chosen
    if (count := len(np.unique(origin.groups))) >= len(np.unique(origin.digests)):
        return chosen  # No two samples share a group.
    if count < (splitter.folds or 2):
        raise _too_few_groups(origin)
    say(
        "split",
        f"samples that share their {origin.group_column} stay on one side; "
        "data.group_column=false draws them one by one",
    )
    return replace(chosen, is_grouped=True)


def _leave_out_inherited(splits: Splits) -> None:
    """Take out of validation what the starting checkpoint was trained on."""
    if (inherited := splits.context.seen.inherited) is None:
        return
    val = splits["val"]
    splits["val"], names = val.without(inherited)
    if not len(splits["val"]):
        raise nothing_left_to_validate()
    for name in names:  # A stream has one name for all that it lost.
        count = (len(val) - len(splits["val"])) // len(names)
        splits.left_out.add(name[-200:], Reason.TRAINED_ON, count=count)


def _check(splits: Splits, chosen: HoldOut, whole: Samples) -> Iterator[str]:
    seen = splits.context.seen
    if "val" not in splits:
        if chosen.is_grouped and not splits.has_typed_groups and seen.is_new_run:
            raise _too_few_groups(whole.origin)
        if chosen.is_grouped:
            yield "There are too few groups to hold one out, so nothing validates."
        elif len(whole) > 2 * len(np.unique(whole.targets)):
            yield "The samples of each class are identical, so nothing validates."
        return
    if seen.inherited is not None and is_among(whole.origin.ids, seen.inherited).any():
        say("split", "no sample that the starting checkpoint was trained on validates")
    if whole.kind != "classes":
        return
    train, val = splits["train"].label_counts(), splits["val"].label_counts()
    fix = "More samples or groups of it would help."
    if untrained := [whole.classes[number] for number in np.flatnonzero((train == 0) & (val > 0))]:
        yield (
            f"Every sample of {some_of(untrained)} is held out, so the model cannot learn that "
            f"class, and its scores understate it. {fix}"
        )
    if unscored := [whole.classes[number] for number in np.flatnonzero((val == 0) & (train > 1))]:
        yield f"No sample of {some_of(unscored)} validates, so the scores leave it out. {fix}"


def _too_few_groups(origin: Origin) -> Ambiguous:
    return Ambiguous(
        f"The column {origin.group_column} looks like groups that must not cross a split, and it "
        "has too few of them to validate on some and to train on every class.",
        {
            "If its groups may cross": ["data.group_column=false"],
            "To validate on nothing": ["data.val_share=0", "data.folds=null", "data.fold=0"],
        },
    )
