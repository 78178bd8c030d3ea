"""Decide whether loading held training back, and what to try if it did."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.loading.host import usable_cores

# A wait matters if it takes this share of the time, and at least so many seconds.
MATERIAL_WAIT, LEAST_WAIT_S = 0.05, 1.0
BUSY_GPU = 0.8


class LoaderFacts(NamedTuple):
    """What the advice needs to know about the training loader."""

    workers: int
    # Whether most of the wait was for workers that start again in each epoch.
    restarts_workers: bool = False
    is_stream: bool = False
    # How to make each sample only once, if that is not being done yet.
    cache_advice: str | None = None
    why_no_workers: str | None = None
    # "loader." for a run, whose settings are config keys, and "" for arguments in Python.
    prefix: str = ""


def verdict(speed: Mapping[str, Any], loader: LoaderFacts | None) -> str:
    """Return one sentence on the measured `speed`. `loader` is None if it is no DataLoader."""
    busy, waited = speed.get("gpu_utilization"), speed["wait_share"] * speed["training_s"]
    if speed["wait_share"] < MATERIAL_WAIT:
        if busy is None or busy >= BUSY_GPU:
            return "data did not hold training back"
        return (
            f"data kept up, but the GPU was only {busy:.0%} busy, so its steps are too small. "
            "Try a larger loader.batch_size or a larger model"
        )
    if waited - speed["first_batch_s"] < MATERIAL_WAIT * speed["training_s"]:
        return "the wait was mostly for the first batch, which a longer run would not notice"
    if waited - speed["first_batch_s"] < LEAST_WAIT_S:
        return "the wait for data was too short to matter"
    tasks = " task=tune finds the best settings, and task=bench the slowest stage."
    return f"data held training back. {_advice(loader)}{tasks if loader and loader.prefix else ''}"


def _advice(loader: LoaderFacts | None) -> str:
    """Return the one change that would help most."""
    if loader is None:
        return "Make its batches ahead of time, in the workers of a stoker.DataLoader."
    workers, prefix = loader.workers, loader.prefix
    if prefix and loader.cache_advice:
        return loader.cache_advice
    if not workers and loader.why_no_workers:
        return f"There are no workers: {loader.why_no_workers}. Change that, or pass num_workers."
    if workers and loader.restarts_workers:
        return (
            f"The wait is for workers that start each epoch. Pass {prefix}persistent_workers=True."
        )
    if workers < usable_cores() - 1 or not workers:
        if loader.is_stream:
            return "Give the DataLoader workers, and let each read its own part of the stream."
        return f"Pass {prefix}num_workers={max(min(8, usable_cores()), 2 * workers)}."
    return (
        loader.cache_advice
        or "Every core is at work. Use lighter transforms, or move them to the GPU."
    )
