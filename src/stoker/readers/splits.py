"""`Splits`, which a reader returns, with their hold-out, their checks and their summary."""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
from annotated_types import Ge, Lt

from stoker.cache.cache import Cache
from stoker.cache.entries import Mappable
from stoker.core.console import log, say
from stoker.core.errors import Ambiguous, SampleError, UserError, some_of
from stoker.loading.context import Context
from stoker.samples.hold_out import (
    SPLITS,
    HoldOut,
    SplitHistory,
    Splitter,
    is_among,
    nothing_left_to_validate,
)
from stoker.samples.info import LeftOut, ModelSpec, Reason, SampleInfo
from stoker.samples.samples import Samples

MAX_SKIPPED_NAMES = 3000

# The types of data.val_share, data.folds and data.fold.
Share = Annotated[float, Ge(0), Lt(1)]
Folds = Annotated[int, Ge(2)] | None
Fold = Annotated[int, Ge(0)]
SPLIT_KEYS = {"val_share": Share, "folds": Folds, "fold": Fold}


class InputRow(NamedTuple):
    """One row of what a model is given to predict on."""

    name: str
    row: int | None  # In the test split, or None if it is skipped.
    keys: Mapping[str, object] = {}  # Such as its line and its id.
    skipped: str = ""  # Why.


class Findings(dict[str, list[str]]):
    """The warnings of each check that has been made, which `task=doctor` lists."""

    def note(self, check: str, warnings: Iterable[str]) -> None:
        """Give these warnings, and keep them."""
        kept = self.setdefault(check, [])
        for warning in warnings:
            log.warning(warning)
            kept.append(warning)


class Tally(Protocol):
    """Counts something in each training batch, for a part of `result.json`."""

    def count(self, batch: Any) -> None: ...

    def report(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class Splits(UserDict[str, Samples]):
    """The `Samples` of `train`, `val` and `test`, as far as the data has those.

    A data module may add, replace or remove a split before it serves them.
    """

    data: dict[str, Samples]
    name: str
    context: Context
    cache: Cache
    fingerprint: str | None = None  # The digest of the training split as it was read.
    version: str | None = None  # The digest of every split.
    sample_note: str | None = None  # Why a generated sample stands in, and how to get real data.
    unlabelled: list[str] = field(default_factory=list)  # The splits that cannot be scored.
    class_names: list[str] = field(default_factory=list)  # If no field `label` has them.

    # For the checkpoint: how a raw sample becomes an input, and what else a network is told.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    input_facts: dict[str, Any] = field(default_factory=dict)

    # For the hold-out.
    has_typed_groups: bool = False
    hold_out: HoldOut | None = None  # Set if `val` is drawn from the training split.

    # For the reports.
    places: list[Path] = field(default_factory=list)  # Those that the user named.
    left_out: LeftOut = field(default_factory=LeftOut)
    doubts: list[str] = field(default_factory=list)  # Warnings that a file may have been misread.
    findings: Findings = field(default_factory=Findings)
    tally: Tally | None = None
    listed_input: list[InputRow] | None = None  # With its skipped rows, if new input has any.
    on_sample_error: Callable[[SampleError], None] = lambda error: (
        None
    )  # It may raise a fuller one.
    kept_open: object = None  # The copies of URLs, whose files stay for as long as this lives.

    @property
    def first(self) -> Samples:
        """The training split, or failing that any other."""
        return self["train"] if "train" in self else next(iter(self.values()))

    @property
    def tokenizer(self) -> Any:
        """That of texts that have been tokenised, and otherwise None."""
        return self.input_facts.get("tokenizer")

    def ids(self, split: str) -> np.ndarray | None:
        """What a checkpoint knows each of a split's samples by, if there are any to list."""
        return self[split].ids() if split in self else None

    def model_facts(self) -> dict[str, Any]:
        """What a network or a LightningModule is given, if it has a parameter of that name."""
        if not self or (labels := self.first.labels) is None:
            return self.input_facts
        return labels.facts(self.first.label_counts()) | self.input_facts

    def as_trained(self, classes: list[str]) -> ModelSpec:
        """What a checkpoint is to record of the labels and the preprocessing."""
        return ModelSpec(classes, self.preprocessing, self.model_facts())

    def seen_in_training(self) -> SplitHistory:
        """What a checkpoint is to record of the samples."""
        before, trained = self.context.history, self.ids("train")
        earlier = [ids for ids in (before.trained, before.inherited) if ids is not None]
        if trained is not None and earlier:  # The weights have seen those too.
            trained = np.unique(np.concatenate([trained, *earlier]))
        declared = ["test"] if self.hold_out else ["val", "test"]
        reserved = [ids for ids in map(self.ids, declared) if ids is not None]
        return replace(
            before,
            trained=trained,
            held=self.ids("val") if self.hold_out else None,
            reserved=np.sort(np.concatenate(reserved)) if reserved else None,
            held_by=self.hold_out.describe() if self.hold_out else "",
        )

    def settle_cache(self, others: Sequence[Mappable] = ()) -> None:
        """Measure the fields' cache entries, and load them into RAM if `data.cache` asks for it."""
        entries = (field.cached() for each in self.values() for field in each.fields.values())
        held = self.cache.settle(
            [*{id(entry): entry for entry in entries if entry}.values(), *others]
        )
        host = self.context.host
        self.context.host = replace(host, available_ram=host.available_ram - held)

    def input_rows(self) -> Iterator[InputRow]:
        """Every row of the test split as it was given, the skipped ones too."""
        if self.listed_input is not None:
            return iter(self.listed_input)
        return (InputRow(self["test"].name(row), row) for row in range(len(self["test"])))


@dataclass
class DataSummary:
    """The `data` part of `result.json`."""

    name: str
    classes: list[str]
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    cache: str = "none"
    cache_bytes: int = 0
    cached_share: float | None = None  # Of the images, if the cache holds only a part.
    is_sample: bool = False
    sample_note: str | None = None
    skipped: int = 0
    skipped_samples: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)  # In training; empty if unknown.
    unlabelled: list[str] = field(default_factory=list)  # Splits that cannot be scored.
    targets: str | None = None  # `classes`, `tags` or `values`, if that is known.
    left_out: dict[str, int] = field(default_factory=dict)  # Files and rows, by reason.
    overlap: dict[str, int] = field(default_factory=dict)  # A split's samples that also train.
    version: str | None = None  # The digest of every split.


def check(splits: Splits) -> dict[str, int]:
    """Warn of samples that are in two splits, and say what is left out. This returns `overlap`."""
    found = ((name, splits[name].comparable()) for name in SPLITS if name in splits)
    comparable = {name: samples for name, samples in found if samples is not None}
    if not comparable:
        return {}
    overlap, earlier = {}, np.empty(0, np.uint64)
    warnings = []
    for name, samples in comparable.items():
        ids, rows, noun = samples.entries_in(samples.origin.ids), np.arange(len(samples)), "samples"
        if documents := samples.inputs.documents():
            (ids, rows), noun = documents, "documents"
        if len(shared := np.flatnonzero(is_among(ids, earlier))):
            overlap[name] = len(shared)
            other = "training or validation" if name == "test" and "val" in splits else "training"
            warnings.append(
                f"{len(shared):,} of the {len(ids):,} {name} {noun} are in {other} too, such "
                f"as {samples.name(rows[shared[0]])[-100:]!r}. They flatter its score: keep each "
                "in one split only."
            )
        earlier = np.concatenate([earlier, ids])
    splits.findings.note("splits", [*warnings, *_shared_groups(comparable, splits)])
    splits.left_out.say_ordinary()
    splits.findings.note("files", [*splits.left_out.warnings(), *splits.doubts])
    return overlap


def summarise(splits: Splits, overlap: dict[str, int]) -> DataSummary:
    """The summary of splits that have been checked."""
    left_out, train = splits.left_out, splits.get("train")
    class_counts = []
    if train is not None and train.labels is not None:
        class_counts = train.labels.class_counts(train.label_counts())
    return DataSummary(
        name=splits.name,
        classes=splits.class_names or splits.first.classes,
        counts={name: len(splits.get(name, ())) for name in SPLITS},
        cache=splits.cache.mode,
        cache_bytes=splits.cache.nbytes,
        cached_share=_cached_share(splits),
        is_sample=splits.sample_note is not None,
        sample_note=splits.sample_note,
        skipped=left_out.counts[Reason.UNREADABLE],
        skipped_samples=left_out.faults()[:MAX_SKIPPED_NAMES],
        class_counts=class_counts,
        unlabelled=splits.unlabelled,
        targets=splits.first.kind,
        left_out=dict(left_out.counts),
        overlap=overlap,
        version=splits.version,
    )


def _cached_share(splits: Splits) -> float | None:
    """Return the share of the inputs that the cache holds, if it holds only some of them."""
    fields = {id(entry): each.inputs for each in splits.values() if (entry := each.inputs.cached())}
    held = sum(entry.rows for field in fields.values() if (entry := field.cached()))
    total = sum(len(field.sources) for field in fields.values())
    return held / total if held < total else None


def _shared_groups(comparable: dict[str, Samples], splits: Splits) -> Iterator[str]:
    train = comparable.get("train")
    if train is None or train.origin.groups is None:
        return
    for name, samples in comparable.items():
        # In the user's own splits, a column that merely looks like groups is not held against them.
        counts = splits.has_typed_groups or (name == "val" and splits.hold_out)
        if name != "train" and counts and samples.origin.groups is not None:
            groups = samples.entries_in(samples.origin.groups)
            if count := is_among(groups, train.entries_in(train.origin.groups)).sum():
                yield (
                    f"{count:,} {name} samples share their {train.origin.group_column} with "
                    "training samples. Keep each group in one split only."
                )


def hold_out(splits: Splits, val_share: Share = 0.1, folds: Folds = None, fold: Fold = 0) -> None:
    """If the data has no validation split, take `val_share` of each class out of training for one.

    With `folds`, one of them validates, whether the data has such a split or not. Identical
    samples stay on one side, as do groups, and a table's own folds are obeyed. A resumed run keeps
    its hold-out, and nothing validates that a starting checkpoint was trained on.
    """
    seed, seen = splits.context.seed, splits.context.history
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
    seen, origin = splits.context.history, splits["train"].origin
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
    if (inherited := splits.context.history.inherited) is None:
        return
    val = splits["val"]
    splits["val"], names = val.without(inherited)
    if not len(splits["val"]):
        raise nothing_left_to_validate()
    for name in names:  # A stream has one name for all that it lost.
        count = (len(val) - len(splits["val"])) // len(names)
        splits.left_out.add(name[-200:], Reason.TRAINED_ON, count=count)


def _check(splits: Splits, chosen: HoldOut, whole: Samples) -> Iterator[str]:
    seen = splits.context.history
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


def _too_few_groups(origin: SampleInfo) -> Ambiguous:
    return Ambiguous(
        f"The column {origin.group_column} looks like groups that must not cross a split, and it "
        "has too few of them to validate on some and to train on every class.",
        {
            "If its groups may cross": ["data.group_column=false"],
            "To validate on nothing": ["data.val_share=0", "data.folds=null", "data.fold=0"],
        },
    )
