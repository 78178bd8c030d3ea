"""The doctor's checks that the data would load in spawned workers, as on Windows and macOS."""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from stoker.console import size
from stoker.diagnosis.findings import Finding
from stoker.loading.batch import same_tensors, tensors_in
from stoker.loading.pickling import pickle_for_workers
from stoker.training.datamodule import DataModule


def pickles(data: DataModule) -> Finding:
    """Raises an error that names whatever cannot be sent to a spawned worker."""
    return Finding(
        "pass", f"each worker is sent {size(len(pickle_for_workers(data.loaders.fetchers)))}"
    )


def first_batches(data: DataModule, **settings: Any) -> list[Any]:
    """A few training batches, made with these loader settings."""
    request = data.loaders.request
    data.loaders.use(replace(request, pin_memory=False, **settings))
    try:
        with closing(iter(data.loaders["train"])) as batches:  # type: ignore[type-var]
            return list(islice(batches, 3))
    finally:
        data.loaders.use(request)


def spawned_batches(data: DataModule) -> list[Any]:
    """A few training batches from a spawned worker."""
    # No timeout is added: with one, torch may not look for a dead worker until it has run out.
    return first_batches(data, engine="processes", num_workers=1, start_method="spawn")


def on_cpu(batches: list[Any]) -> Finding:
    """Fails if the Dataset returns tensors that are on a GPU."""
    if devices := {str(t.device) for t in tensors_in(batches) if t.device.type != "cpu"}:
        fix = "Let the Dataset return CPU tensors: each batch is moved after it leaves the loader."
        return Finding("fail", f"the batches are on {devices.pop()}. {fix}")
    return Finding("pass", "the batches are on the CPU")


def same_as_inline(spawned: list[Any], inline: list[Any]) -> Finding:
    """Fails if a worker's batches differ from those of the main process."""
    if same_tensors(spawned, inline):
        return Finding("pass", "a spawned worker gives the same samples as inline loading")
    return Finding(
        "fail",
        "a spawned worker gives other samples than inline loading. The Dataset keeps state, such "
        "as its own random generator or a global that was set after import. Use the global "
        "generators, which are seeded for each batch, and pass other state to its constructor.",
    )
