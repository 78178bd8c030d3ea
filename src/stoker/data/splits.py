"""What a reader returns: the `Samples` of each split, and an account of the reading."""

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.console import log
from stoker.data.context import Context
from stoker.errors import SampleError
from stoker.fields.samples import Samples
from stoker.loading.cache import Mappable
from stoker.loading.cache_front import Cache
from stoker.samples.hold_out import HoldOut, Seen
from stoker.samples.left_out import LeftOut
from stoker.samples.trained import Trained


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

    def as_trained(self, classes: list[str]) -> Trained:
        """What a checkpoint is to record of the labels and the preprocessing."""
        return Trained(classes, self.preprocessing, self.model_facts())

    def seen_in_training(self) -> Seen:
        """What a checkpoint is to record of the samples."""
        before, trained = self.context.seen, self.ids("train")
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
