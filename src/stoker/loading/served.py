"""The plan and the `collate_fn` that connect a split of `Samples` to a DataLoader."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.core.errors import UserError
from stoker.loading.plan import Order, Plan, Sampler, Schedule, Weighted
from stoker.loading.pool import WorkerPool
from stoker.loading.samplers import SamplerPlan, checked_rows
from stoker.loading.worker import fetch_here
from stoker.samples.batch import Batch
from stoker.samples.labels import TagTable
from stoker.samples.samples import Rows, Samples


class PassOptions(NamedTuple):
    """The options that a data module sets at the start of each pass over a split."""

    # The epoch and the step to start at. With None, the loader uses its own position.
    position: tuple[int, int] | None = None
    # True if no user hook sees a batch before `prepare`, so that workers may normalise it.
    may_prepare: bool = False


@dataclass(eq=False)
class Served:
    """The `collate_fn` of a `stoker.DataLoader` over `Samples`, whose fields make their batches.

    Libraries that rebuild a loader pass its `collate_fn` on, so this object carries everything that
    the new loader needs. Only an ordinary DataLoader, such as the one that Accelerate builds, ever
    calls the object.
    """

    samples: Samples
    split: str
    # With None, the loader creates its own pool.
    pool: WorkerPool | None = None
    # If True, a batch's `index` refers to the whole dataset. If False, it refers to this split.
    keeps_index: bool = True
    # A data module sets this callback, and then prepares each batch itself on the device.
    at_each_pass: Callable[[], PassOptions] | None = None

    def __call__(self, items: Rows | list[Any]) -> Any:
        # `stoker.loader` keeps the user's own Dataset as its `dataset`.
        if isinstance(items, list):
            return self.samples.collate(items)  # type: ignore[attr-defined]
        seed = int(torch.randint(2**62, ()))
        batch = self.with_index(fetch_here(self.samples.fetcher(), np.asarray(items.rows), seed))
        if self.at_each_pass:
            return batch
        batch = self.samples.prepare(batch, self.split == "train")
        return dict(batch) if isinstance(batch, dict) else batch

    def with_index(self, batch: Batch) -> Batch:
        """Convert a batch's `index` from positions in this split to indices in the dataset."""
        if self.keeps_index and self.samples.rows is not None:
            batch["index"] = torch.from_numpy(self.samples.index_of(batch["index"].cpu().numpy()))
        return batch


def plan_for(samples: Samples, order: Order) -> Schedule:
    """Return the plan that divides a split into batches."""
    if isinstance(order.sampler, SamplerPlan):
        as_rows = partial(checked_rows, "batch_sampler", len(samples))
        return replace(order.sampler, seed=order.seed, as_rows=as_rows, sets_epoch=True)
    # A stream has no indices to plan, so it brings its own schedule.
    if hasattr(samples, "plan"):
        return samples.plan(order)
    sampler, batch_size, seed, train, drop_last, bucket = order
    labels = _labels_for(samples, sampler) if train else samples.targets
    lengths = samples.lengths() if bucket else None
    plan = Plan(labels, sampler, batch_size, seed, train, drop_last, lengths)
    is_whole = lengths is not None and samples.inputs.sorts_whole_epoch
    return replace(plan, sorts_whole_epoch=is_whole)


def _labels_for(samples: Samples, sampler: Sampler) -> np.ndarray:
    """Return the label by which a sampler sees each sample: its class, or its rarest tag."""
    counts = samples.label_counts()
    if isinstance(sampler, Weighted) and samples.kind == "values":
        raise UserError(
            "A weighted sampler needs classes or tags, but the targets are regression values. "
            "Pass sampler=shuffle."
        )
    if isinstance(sampler, Weighted) and not len(counts):
        raise UserError(
            "A weighted sampler needs a Dataset with `classes` and `targets`, which lists "
            "every sample's class. Otherwise pass sampler=shuffle."
        )
    table = None if samples.labels is None else samples.labels.table
    if isinstance(table, TagTable):
        return table.rarest(table.counts(counts), if_none=table.width)[samples.targets]
    return samples.targets if table is None else np.zeros(len(samples), int)
