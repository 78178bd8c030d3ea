"""Data whose splits are `Samples`, whatever their fields are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.data.base import Data
from stoker.errors import UserError
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.field import Arrival
from stoker.fields.samples import Samples
from stoker.loading.balance import Weighted
from stoker.loading.batch import PreparedBatch
from stoker.loading.loader import Loader
from stoker.loading.plan import Plan
from stoker.loading.worker import Fetcher
from stoker.samples.tags import TagTable
from stoker.samples.targets import Targets
from stoker.samples.values import ValueTable, value_scales


class SampleData(Data):
    """A subclass's `setup` makes the `Samples` of each split, and calls `serve_samples`."""

    splits: Mapping[str, Samples] = {}  # A batch's `index` is a row of these.
    targets = Targets("classes", [], {})  # Those of training.
    _scales: Mapping[str, list[float]] = {}

    def serve_samples(
        self, splits: Mapping[str, Samples], batch_bytes: int, bucket: bool = False, **traits: bool
    ) -> None:
        """With `bucket`, samples of similar lengths share a batch. `traits` are as for `serve`."""
        fetchers = self.fetchers_of(splits)
        plans = {
            split: self.plan(split, samples.targets, samples.lengths() if bucket else None)
            for split, samples in splits.items()
        }
        self.serve(plans, fetchers, batch_bytes, **traits)

    def fetchers_of(self, splits: Mapping[str, Samples]) -> dict[str, SampleFetcher]:
        """Take these as the splits, of which only `train` is augmented."""
        self.splits = {name: each.for_training(name == "train") for name, each in splits.items()}
        if splits:
            usual = "train" if "train" in splits else next(iter(splits))
            self.device_fields = self.splits[usual].device_fields()
        return {split: SampleFetcher(samples.fields) for split, samples in self.splits.items()}

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        if not self.device_fields:
            return batch
        # A worker, or another kind of engine, may have done all but the mixing.
        is_prepared = isinstance(batch, PreparedBatch) or bool(self.request.backend)
        num_classes = len(self.targets.classes) if self.targets.kind == "classes" else 0
        given = batch
        arrival = Arrival(train, is_prepared, lambda: self.seed_of(given), num_classes)
        for name, field in self.device_fields.items():
            batch = field.prepare(batch, name, arrival)
        return batch

    def preparing(self) -> dict[str, Fetcher]:
        """There are none for a GPU, which is faster at that work.

        Nor are there any if a subclass has its own `prepare_batch`, which is promised bytes.
        """
        is_overridden = type(self).prepare_batch is not SampleData.prepare_batch
        if self.device.type != "cpu" or is_overridden or self.gives_features:
            return {}
        prepared = {
            split: SampleFetcher(samples.fields).prepared()
            for split, samples in self.splits.items()
            if samples.device_fields()
        }
        return {split: fetcher for split, fetcher in prepared.items() if fetcher}

    def plain_loader(self, split: str) -> Loader:
        if split not in self.splits:
            return super().plain_loader(split)
        samples = self.splits[split].for_training(False)
        return self.loader_in_order(SampleFetcher(samples.fields), len(samples))

    def sample_name(self, split: str, row: int) -> str:
        return self.splits[split].name(row)

    def raw_sample(self, split: str, row: int) -> Any:
        return self.splits[split].original(row) if split in self.splits else None

    def exact_values(self, split: str, rows: np.ndarray) -> np.ndarray | None:
        labels = self.splits[split].labels if split in self.splits else None
        if labels is not None and isinstance(table := labels.targets.table, ValueTable):
            return table.values[labels.numbers[rows]]
        return None

    def plan(self, split: str, labels: np.ndarray, lengths: np.ndarray | None = None) -> Plan:
        if split != "train" or (table := self.targets.table) is None:
            return super().plan(split, labels, lengths)
        # These labels are rows of the table. A sampler is shown each sample's rarest tag.
        self.count_targets(np.bincount(labels, minlength=len(table)))
        counts, strata = self.summary.class_counts, np.zeros_like(labels)
        if isinstance(table, TagTable):
            strata = table.rarest(np.array(counts), if_none=len(counts))[labels]
        plan = super().plan(split, strata, lengths)
        self.summary.class_counts = counts
        return plan

    def count_targets(self, counts: np.ndarray) -> None:
        """Note the size of each class or tag, or the scale of the values.

        `counts` says how many training samples have each label number.
        """
        table, used = self.targets.table, np.flatnonzero(counts)
        if table is None:
            self.summary.class_counts = counts.tolist()
        elif isinstance(table, TagTable):
            self.summary.class_counts = table.counts(counts).tolist()
            self._scales = {"tag_shares": (self.summary.class_counts / counts.sum()).tolist()}
        elif isinstance(self.sampler, Weighted):
            raise UserError(
                "A weighted sampler needs classes or tags, not values. Pass sampler=shuffle."
            )
        else:
            self._scales = value_scales(table.values[used], counts[used])

    def model_facts(self) -> dict[str, Any]:
        if self.targets.kind == "classes":
            return super().model_facts()
        # To a network, each tag and each value is one output, as a class is.
        outputs = len(self.classes or self._scales.get("value_mean", ()))
        facts = {"target_kind": self.targets.kind, "num_classes": outputs, "num_outputs": outputs}
        return super().model_facts() | facts | dict(self._scales)
