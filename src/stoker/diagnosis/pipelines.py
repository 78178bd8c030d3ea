"""The ways in which the doctor looks into the engine's loaders, and into a user's DataLoaders."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from stoker.data.loaders import Loaders
from stoker.loading.batch import samples_in
from stoker.loading.datasets import draw
from stoker.loading.worker import fetch_here, seeded_globals
from stoker.training.datamodule import DataModule
from stoker.training.plain_data import Data, PlainData, in_order, is_map_style

MAX_STREAMED_BATCHES = 1000  # A user's stream may have no end.
_FIRST_BATCHES, _FIRST_STEPS = 3, 20


class Pipeline(Protocol):
    """What the checks ask. Where an answer may be None, that means that it cannot be known."""

    repeats_in_workers: bool  # Whether a batch is promised to be the same wherever it is made.
    fixes: dict[str, str]  # What to do about each check that fails.

    def every_batch(self) -> Iterator[tuple[str, int, Any]]:
        """Each split's samples once and in order, as the split, a batch's size, and that batch."""

    def first_batches(self, spawned: bool) -> list[Any] | None:
        """A few of training's, made in this process or in a spawned worker."""

    def first_rows(self, epoch: int) -> list[Any] | None:
        """The samples of an epoch's first training batches."""

    def evaluation_batches(self, seed: int) -> dict[str, Any]:
        """The first batch of each split that is scored, with the global generators seeded so."""

    def sent_to_workers(self) -> object: ...

    def smallest_batch(self) -> int:
        """The fewest samples that a training batch has."""


def pipeline_of(data: Data) -> Pipeline:
    """The one that suits this kind of data module."""
    return _Engine(data.loaders) if isinstance(data, DataModule) else _DataLoaders(data)


class _Engine:
    repeats_in_workers = True

    def __init__(self, loaders: Loaders) -> None:
        self.loaders, self.plan = loaders, loaders.plans["train"]
        self.fixes = {
            "shuffling": "Pass sampler=shuffle.",
            "validation": "Take the random transforms out of augment.val, or give data.val its own "
            "Dataset.",
            "last batch": "Raise loader.batch_size, or let the batch sampler drop that batch.",
        }

    def every_batch(self) -> Iterator[tuple[str, int, Any]]:
        for split, samples in self.loaders.splits.items():
            loader = self.loaders.in_order(samples)
            with closing(loader.engine):
                for batch in loader:
                    yield split, loader.last_count, batch

    def first_batches(self, spawned: bool) -> list[Any]:
        request = self.loaders.request
        trial = replace(request, pin_memory=False, num_workers=0)
        if spawned:  # With a timeout, torch may not look for a dead worker until it has run out.
            trial = replace(trial, engine="processes", num_workers=1, start_method="spawn")
        self.loaders.use(trial)
        try:
            return self._batches(0, _FIRST_BATCHES)
        finally:
            self.loaders.use(request)

    def first_rows(self, epoch: int) -> list[Any]:
        if isinstance(self.plan, IterableDataset):  # A stream shuffles after its steps are run.
            return [batch["index"].tolist() for batch in self._batches(epoch, _FIRST_STEPS)]
        return [step.rows.tolist() for step in islice(self.plan.steps(epoch), _FIRST_STEPS)]

    def evaluation_batches(self, seed: int) -> dict[str, Any]:
        return {
            split: fetch_here(self.loaders.fetchers[split], next(plan.steps(0)).rows, seed)
            for split, plan in self.loaders.plans.items()
            if split != "train"
        }

    def sent_to_workers(self) -> object:
        return self.loaders.fetchers

    def smallest_batch(self) -> int:
        if isinstance(self.plan, IterableDataset):  # Its steps are pieces, not batches.
            return self.loaders.request.batch_size
        return min(len(step.rows) for step in self.plan.steps(0))

    def _batches(self, epoch: int, count: int) -> list[Any]:
        with closing(self.loaders.training_batches(epoch)) as batches:  # type: ignore[type-var]
            return [batch for _, batch in islice(batches, count)]


class _DataLoaders:
    repeats_in_workers = False

    def __init__(self, data: PlainData) -> None:
        self.data, self.loaders = data, data.loaders
        self.fixes = {
            "shuffling": "Give its DataLoader shuffle=True.",
            "validation": "Give validation a Dataset with no random transforms.",
            "last batch": "Give the DataLoader drop_last=True.",
        }

    def every_batch(self) -> Iterator[tuple[str, int, Any]]:
        has_test = self.data.can_score("test")
        for split, stage in (("test", "test"), ("train", "fit"), ("val", None)):
            if has_test and stage:
                self.data.datamodule.setup(stage)
            for loader in self.loaders.of(split):
                batches: Any = islice(loader, MAX_STREAMED_BATCHES)
                if is_map_style(loader):
                    batches = in_order(loader, batch_size=self.loaders.request.batch_size)
                yield from ((split, samples_in(batch), batch) for batch in batches)

    def first_batches(self, spawned: bool) -> list[Any] | None:
        loader, *others = self.loaders.of("train")
        batches: Any = (batch for _, batch in self.loaders.training_batches(0))
        if spawned:
            if not is_map_style(loader):
                return None
            batches = in_order(loader, batch_size=2, num_workers=1, multiprocessing_context="spawn")
        elif is_map_style(loader) and not others:
            batches = in_order(loader, batch_sampler=loader.batch_sampler)
        return list(islice(batches, _FIRST_BATCHES))

    def first_rows(self, epoch: int) -> list[Any] | None:
        if not (loaders := self._map_style("train")):
            return None
        drawn = draw(loaders[0].batch_sampler, epoch, np.random.default_rng(epoch))
        return [np.asarray(rows).tolist() for rows in drawn[:_FIRST_STEPS]]

    def evaluation_batches(self, seed: int) -> dict[str, Any]:
        with seeded_globals(seed):
            first = (
                next(iter(in_order(each, batch_size=8)), None) for each in self._map_style("val")
            )
            return {"val": list(first)}

    def sent_to_workers(self) -> object:
        loaders = (*self.loaders.of("train"), *self.loaders.of("val"))
        return [(each.dataset, each.collate_fn) for each in loaders if isinstance(each, DataLoader)]

    def smallest_batch(self) -> int:
        sizes = (len(rows) for loader in self._map_style("train") for rows in loader.batch_sampler)
        return min(sizes, default=2)

    def _map_style(self, split: str) -> list[Any]:
        return [loader for loader in self.loaders.of(split) if is_map_style(loader)]
