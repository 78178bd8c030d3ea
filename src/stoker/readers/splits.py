"""`Splits`, which readers return, and functions that hold out, check and summarise splits."""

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
    """A row of the input that a model predicts on."""

    name: str
    # The index in the test split, or None if the row is skipped.
    row: int | None
    # Values that identify the row, such as its line number and its id.
    keys: Mapping[str, object] = {}
    # The reason why the row is skipped, if it is.
    skipped: str = ""


class Findings(dict[str, list[str]]):
    """The warnings from each check that has run. `task=doctor` lists them."""

    def note(self, check: str, warnings: Iterable[str]) -> None:
        """Log these warnings, and keep them under the name of the check."""
        kept = self.setdefault(check, [])
        for warning in warnings:
            log.warning(warning)
            kept.append(warning)


class Tally(Protocol):
    """A counter that sees each training batch, and reports a section of `result.json`."""

    def count(self, batch: Any) -> None: ...

    def report(self) -> dict[str, Any]: ...


@dataclass(eq=False)
class Splits(UserDict[str, Samples]):
    """A dict from `train`, `val` and `test` to `Samples`, for the splits that the data has.

    Readers return this class. A data module may add, replace or remove a split before it serves
    them. The optional attributes are described in the class body.

    Args:
        data: The `Samples` of each split.
        name: The dataset's name.
        context: The run's context.
        cache: The cache that stores the splits' fields.

    Example:
        >>> splits = read_texts(TextOptions(root="reviews.csv"), Context())
        >>> splits["train"] = splits["train"].only(np.arange(1000))
    """

    data: dict[str, Samples]
    name: str
    context: Context
    cache: Cache
    # The content hash of the training split as it was read.
    fingerprint: str | None = None
    # The content hash of all splits.
    version: str | None = None
    # A note on why generated data is used, and how to get real data.
    sample_note: str | None = None
    # The splits that have no labels, and so cannot be scored.
    unlabelled: list[str] = field(default_factory=list)
    # The class names, if there is no `label` field to provide them.
    class_names: list[str] = field(default_factory=list)

    # For the checkpoint: how a raw sample becomes an input, and what else a network is told.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    input_facts: dict[str, Any] = field(default_factory=dict)

    # For the hold-out.
    has_typed_groups: bool = False
    # Set if `val` is held out from the training split.
    hold_out: HoldOut | None = None

    # For the reports.
    # The paths that the user gave.
    places: list[Path] = field(default_factory=list)
    left_out: LeftOut = field(default_factory=LeftOut)
    # Warnings that a file may have been misread.
    doubts: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    tally: Tally | None = None
    # The rows of new input, including any skipped rows.
    listed_input: list[InputRow] | None = None
    # Called when a sample cannot be read. It may raise a more detailed error.
    on_sample_error: Callable[[SampleError], None] = lambda error: None
    # The local copies of URLs. This reference protects their files from cache eviction.
    kept_open: object = None

    @property
    def first(self) -> Samples:
        """The training split, or the first split if there is no training split."""
        return self["train"] if "train" in self else next(iter(self.values()))

    @property
    def tokenizer(self) -> Any:
        """The tokenizer, if the samples are tokenised texts, and otherwise None."""
        return self.input_facts.get("tokenizer")

    def ids(self, split: str) -> np.ndarray | None:
        """Return the ids by which checkpoints identify a split's samples.

        Return None if the split does not exist or is a stream.
        """
        return self[split].ids() if split in self else None

    def model_facts(self) -> dict[str, Any]:
        """Return the values that a network or LightningModule can receive by parameter name."""
        if not self or (labels := self.first.labels) is None:
            return self.input_facts
        return labels.facts(self.first.label_counts()) | self.input_facts

    def as_trained(self, classes: list[str]) -> ModelSpec:
        """Return the description of the labels and the preprocessing that a checkpoint saves."""
        return ModelSpec(classes, self.preprocessing, self.model_facts())

    def seen_in_training(self) -> SplitHistory:
        """Return the record of trained and held-out samples that a checkpoint saves."""
        before, trained = self.context.history, self.ids("train")
        earlier = [ids for ids in (before.trained, before.inherited) if ids is not None]
        # The weights were also trained on the samples of earlier runs.
        if trained is not None and earlier:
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
        """Iterate over the rows of the test split as they were given, including skipped rows."""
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
    # The fraction of the images that is cached, if only some are.
    cached_share: float | None = None
    is_sample: bool = False
    sample_note: str | None = None
    skipped: int = 0
    skipped_samples: list[str] = field(default_factory=list)
    # The number of training samples in each class. Empty if unknown.
    class_counts: list[int] = field(default_factory=list)
    # The splits that have no labels, and so cannot be scored.
    unlabelled: list[str] = field(default_factory=list)
    # The kind of targets, if known: `classes`, `tags` or `values`.
    targets: str | None = None
    # The number of files and rows that were left out, by reason.
    left_out: dict[str, int] = field(default_factory=dict)
    # The number of each split's samples that are also in an earlier split.
    overlap: dict[str, int] = field(default_factory=dict)
    # The content hash of all splits.
    version: str | None = None


def check(splits: Splits) -> dict[str, int]:
    """Warn about samples that are in two splits, and report what was left out.

    Return the number of each split's samples that are also in an earlier split.
    """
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
                f"as {samples.name(rows[shared[0]])[-100:]!r}. They make the score too high. "
                "Keep each in one split only."
            )
        earlier = np.concatenate([earlier, ids])
    splits.findings.note("splits", [*warnings, *_shared_groups(comparable, splits)])
    splits.left_out.say_ordinary()
    splits.findings.note("files", [*splits.left_out.warnings(), *splits.doubts])
    return overlap


def summarise(splits: Splits, overlap: dict[str, int]) -> DataSummary:
    """Return the summary of splits that `check` has checked."""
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
    """Return the fraction of the inputs that is cached, or None if all are cached."""
    fields = {id(entry): each.inputs for each in splits.values() if (entry := each.inputs.cached())}
    held = sum(entry.rows for field in fields.values() if (entry := field.cached()))
    total = sum(len(field.sources) for field in fields.values())
    return held / total if held < total else None


def _shared_groups(comparable: dict[str, Samples], splits: Splits) -> Iterator[str]:
    train = comparable.get("train")
    if train is None or train.origin.groups is None:
        return
    for name, samples in comparable.items():
        # A group column that was only guessed causes no warning for splits that the user made.
        counts = splits.has_typed_groups or (name == "val" and splits.hold_out)
        if name != "train" and counts and samples.origin.groups is not None:
            groups = samples.entries_in(samples.origin.groups)
            if count := is_among(groups, train.entries_in(train.origin.groups)).sum():
                yield (
                    f"{count:,} {name} samples share their {train.origin.group_column} with "
                    "training samples. Keep each group in one split only."
                )


def hold_out(splits: Splits, val_share: Share = 0.1, folds: Folds = None, fold: Fold = 0) -> None:
    """Add a validation split that is held out from the training split, if the data has none.

    `splits` is changed in place. Identical samples stay in the same split, as do the samples of a
    group. A table's fold column is followed. A resumed run keeps its validation samples. Samples
    that a starting checkpoint was trained on are never used for validation.

    Args:
        splits: The result of a reader.
        val_share: The fraction of each class to hold out.
        folds: The number of cross-validation folds. If given, one fold is used for validation, even
            if the data has a validation split.
        fold: The fold to validate on, counted from 0.

    Example:
        >>> splits = read_texts(TextOptions(root="reviews.csv"), Context())
        >>> hold_out(splits, val_share=0.2)
        >>> train, val = splits["train"], splits["val"]
    """
    seed, seen = splits.context.seed, splits.context.history
    # If a starting checkpoint does not list its samples, the hold-out reuses its seed.
    splitter = Splitter(val_share, folds, fold, seed if seen.seed is None else seen.seed)
    if "train" not in splits:
        return
    if folds and "val" in splits:
        val, detail = splits.pop("val"), "With data.folds, a training fold is used for validation."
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
    """Choose whether to hold out by the table's folds, by group, or sample by sample."""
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
            f"fold {', '.join(map(str, numbers))} of the column {origin.fold_column} is used for "
            "validation; data.fold_column=false holds out a random split instead",
        )
        return replace(chosen, is_grouped=False, table_folds=numbers)
    if origin.groups is None or splits.has_typed_groups:
        return chosen
    if (count := len(np.unique(origin.groups))) >= len(np.unique(origin.digests)):
        # No two samples share a group.
        return chosen
    if count < (splitter.folds or 2):
        raise _too_few_groups(origin)
    say(
        "split",
        f"samples that share their {origin.group_column} stay on one side; "
        "data.group_column=false ignores the groups",
    )
    return replace(chosen, is_grouped=True)


def _leave_out_inherited(splits: Splits) -> None:
    """Remove from the validation split the samples that the starting checkpoint was trained on."""
    if (inherited := splits.context.history.inherited) is None:
        return
    val = splits["val"]
    splits["val"], names = val.without(inherited)
    if not len(splits["val"]):
        raise nothing_left_to_validate()
    # A stream returns a single name for all the samples that were removed.
    for name in names:
        count = (len(val) - len(splits["val"])) // len(names)
        splits.left_out.add(name[-200:], Reason.TRAINED_ON, count=count)


def _check(splits: Splits, chosen: HoldOut, whole: Samples) -> Iterator[str]:
    seen = splits.context.history
    if "val" not in splits:
        if chosen.is_grouped and not splits.has_typed_groups and seen.is_new_run:
            raise _too_few_groups(whole.origin)
        if chosen.is_grouped:
            yield "There are too few groups to hold one out, so there is no validation split."
        elif len(whole) > 2 * len(np.unique(whole.targets)):
            yield "The samples of each class are identical, so there is no validation split."
        return
    if seen.inherited is not None and is_among(whole.origin.ids, seen.inherited).any():
        say("split", "validation excludes the samples that the starting checkpoint was trained on")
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
            "If a group may be in two splits": ["data.group_column=false"],
            "To train without validation": ["data.val_share=0", "data.folds=null", "data.fold=0"],
        },
    )
