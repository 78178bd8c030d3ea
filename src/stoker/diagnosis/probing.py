"""How the doctor looks into a data module's DataLoaders, whether they are Stoker's or a user's."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from stoker.data.loader import DataLoader
from stoker.data.served import Served
from stoker.loading.batch import samples_in
from stoker.loading.plan import Step
from stoker.loading.samplers import SamplerPlan
from stoker.loading.worker import fetch_here, raising
from stoker.training.plain_data import Data, as_stokers

# A user's stream may have no end.
MAX_STREAMED_BATCHES = 1000
_FIRST_BATCHES, _FIRST_STEPS = 3, 20


def every_batch(data: Data) -> Iterator[tuple[str, int, Any]]:
    """Yield each split's samples once and in order, as the split, a batch's size, and the batch."""
    for split, loader in data.loaders_in_order():
        is_endless = not isinstance(loader, DataLoader) or isinstance(
            loader.dataset, IterableDataset
        )
        for batch in islice(loader, MAX_STREAMED_BATCHES if is_endless else None):
            yield split, getattr(loader, "last_count", 0) or samples_in(batch), batch


def first_batches(data: Data, spawned: bool) -> list[Any] | None:
    """Return a few training batches, made in this process or in a spawned worker.

    This returns None if a worker is asked for, and the training loader cannot be given one.
    """
    loaders = indexed_loaders(data, "train")
    if not loaders or (len(data.loaders_of("train")) > 1 and not spawned):
        batches = (batch for _, batch in data.training_batches(0))
        return None if spawned else list(islice(batches, _FIRST_BATCHES))
    settings: dict[str, Any] = {"pin_memory": False, "num_workers": 0}
    if spawned:
        settings |= {"engine": "processes", "num_workers": 1, "start_method": "spawn"}
    loader, split = loaders[0], _split_in_pool(loaders[0])
    with closing(loader.pool.with_settings(**settings)) as pool, closing(loader.plan) as plan:
        made = plan.batches(lambda steps, seed: raising(pool.run(split, steps, seed)), 0, 0)
        return [batch for _, batch in islice(made, _FIRST_BATCHES)]


def first_rows(data: Data, epoch: int) -> list[Any] | None:
    """Return the indices of an epoch's first training batches, or None if they are unknown."""
    if not (loaders := indexed_loaders(data, "train")):
        return None
    # A stream shuffles its samples after its steps have run.
    if isinstance(loaders[0].plan, IterableDataset):
        with closing(loaders[0].one_pass(epoch)) as batches:
            return [batch["index"].tolist() for batch in islice(batches, _FIRST_STEPS)]
    steps = islice(_steps(loaders[0], epoch), _FIRST_STEPS)
    return [np.asarray(step.rows).tolist() for step in steps]


def evaluation_batches(data: Data, seed: int) -> dict[str, Any]:
    """Return the first batch of each split that is scored, made with this seed."""
    return {
        split: [
            fetch_here(loader.pool.fetchers[_split_in_pool(loader)], step.rows, seed)
            for loader in indexed_loaders(data, split)
            for step in islice(_steps(loader, 0), 1)
        ]
        for split in ("val", "test")
        # A user's data module has made its test split only if it was set up for testing.
        if split in data.splits or split == "val"
    }


def sent_to_workers(data: Data) -> object:
    """Return all that a spawned worker has to unpickle."""
    loaders = [each for split in ("train", "val") for each in data.loaders_of(split)]
    ours = [each.pool.fetchers for each in loaders if isinstance(each, DataLoader)]
    others = [each for each in loaders if not isinstance(each, DataLoader)]
    return ours, [(each.dataset, each.collate_fn) for each in others if hasattr(each, "collate_fn")]


def smallest_batch(data: Data) -> int:
    """Return the fewest samples that a training batch has, as far as that can be known."""
    # The steps of a stream are pieces of its files, and not batches.
    planned = (each for each in indexed_loaders(data, "train") if each.batch_sampler is not None)
    planned = (each for each in planned if not isinstance(each.plan, IterableDataset))
    return min((len(step.rows) for loader in planned for step in _steps(loader, 0)), default=2)


def indexed_loaders(data: Data, split: str) -> list[DataLoader[Any]]:
    """Return a split's loaders of map-style Datasets, each as a `stoker.DataLoader`."""
    loaders = (
        as_stokers(each, data.context.seed, even_subclass=True) for each in data.loaders_of(split)
    )
    ours = (each for each in loaders if isinstance(each, DataLoader))
    return [each for each in ours if not isinstance(each.dataset, IterableDataset)]


def _steps(loader: DataLoader[Any], epoch: int) -> Iterator[Step]:
    plan = loader.plan
    return (replace(plan, sets_epoch=True) if isinstance(plan, SamplerPlan) else plan).steps(epoch)


def _split_in_pool(loader: DataLoader[Any]) -> str:
    return loader.collate_fn.split if isinstance(loader.collate_fn, Served) else ""
