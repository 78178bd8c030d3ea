"""Check the splits that are about to be served, and sum them up for `result.json`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from stoker.data.splits import Splits
from stoker.fields.samples import Samples
from stoker.samples.left_out import Reason
from stoker.samples.splitter import SPLITS, is_among

MAX_SKIPPED_NAMES = 3000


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
