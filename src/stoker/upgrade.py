"""Turn what an earlier release stored into today's form, as it is opened."""

import os
from itertools import chain
from typing import Any

from stoker.errors import UserError
from stoker.seeds import Purpose, seed_for

LOADER_STATE_VERSION = 3


def upgraded_loader_state(state: dict[str, Any], loader: Any) -> dict[str, Any]:
    """Return a loader's state of any format as one of today's format."""
    version = state.get("format_version")
    if version not in range(1, LOADER_STATE_VERSION + 1):
        raise UserError("This is no state of a Stoker loader, or is that of a newer version.")
    state = {"generators": None, "listed": None, "sampler_epoch": None} | state
    if version == 2 and state["step"]:
        from torch.utils.data import IterableDataset

        is_stream = isinstance(loader.dataset, IterableDataset)
        state["listed"] = None if is_stream else _batches_of_format_2(state, loader)
        # Format 2 counted a loader's own loops, and kept the Trainer's epoch beside that count.
        state["epoch"] = (
            state["epoch"] if state["sampler_epoch"] is None else state["sampler_epoch"]
        )
    return state


def _batches_of_format_2(state: dict[str, Any], loader: Any) -> list[Any]:
    """Draw the indices of each batch of the state's epoch, as loaders of that format did."""
    import numpy as np
    import torch
    from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

    from stoker.loading.plan import bucketed, pool_steps
    from stoker.loading.samplers import Shuffled, global_generators_at
    from stoker.loading.worker import seeded_globals

    sampler, batches = loader.sampler, loader.batch_sampler or loader.sampler
    if isinstance(sampler, Shuffled):
        batches = RandomSampler(loader.dataset, generator=loader.generator)
    elif type(sampler) is DistributedSampler and loader.is_sharded_by_lightning:
        shard = sampler.dataset, sampler.num_replicas, sampler.rank, sampler.shuffle
        batches = sampler = DistributedSampler(*shard, int(os.getenv("PL_GLOBAL_SEED", 0)))
    if loader.batch_size and batches is not loader.batch_sampler:
        batches = BatchSampler(batches, loader.batch_size, loader.drop_last)
    for part in (sampler, batches, getattr(batches, "sampler", None)):
        if state["sampler_epoch"] is not None and hasattr(part, "set_epoch"):
            part.set_epoch(state["sampler_epoch"])  # type: ignore[union-attr]

    if loader.generator and state["generators"]["generator"] is not None:
        loader.generator.set_state(state["generators"]["generator"].cpu())
    if state["seed"] is None:
        with global_generators_at(state["generators"]):
            if not (loader.persistent_workers and state["epoch"]):
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            listed = list(batches)
    else:
        seeds = seed_for(Purpose.ORDER, state["seed"], state["epoch"])
        with seeded_globals(int(seeds.generate_state(1)[0])):
            listed = list(batches)
    if (lengths := getattr(sampler, "lengths", None)) is None or not isinstance(sampler, Shuffled):
        return listed

    size, rng = len(listed[0]), np.random.default_rng(listed[0])
    whole = [rows for rows in listed if len(rows) == size]
    pool = pool_steps(len(whole))
    pools = (np.concatenate(whole[start : start + pool]) for start in range(0, len(whole), pool))
    ordered = (
        rows[bucketed(lengths[rows], size, rng)].reshape(-1, size).tolist() for rows in pools
    )
    return [*chain.from_iterable(ordered), *listed[len(whole) :]]
