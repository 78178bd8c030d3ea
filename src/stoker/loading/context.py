"""The settings that a run passes to its data module, apart from the `data.*` keys."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stoker.cache.cache import Cache, CacheMode
from stoker.core.host import Host, detect_host
from stoker.loading.settings import LoaderRequest
from stoker.samples.hold_out import SplitHistory
from stoker.samples.info import ModelSpec


class NewInput(NamedTuple):
    """The input of a trained model. A reader returns it as the test split, in place of the data."""

    model: ModelSpec
    # A file, a folder or a URL. None gives an empty split.
    place: str | None
    needs_labels: bool = False


@dataclass
class Context:
    """The settings of a run that a data module passes on to its reader.

    A data module of your own seldom needs more than `seed`.

    Args:
        loader: The `loader.*` keys.
        seed: The run's seed.
        host: The machine's cores, memory and accelerator.
        history: The samples of each split that the run's checkpoint lists, if there is one.
        new_input: The input to predict or evaluate on, which replaces the training data.
        device_index: The index of the GPU. None means the current device.

    Example:
        >>> context = Context(LoaderRequest(batch_size=64), seed=1)
    """

    loader: LoaderRequest = field(default_factory=LoaderRequest)
    seed: int = 0
    host: Host = field(default_factory=detect_host)
    history: SplitHistory = field(default_factory=SplitHistory)
    new_input: NewInput | None = None
    device_index: int | None = None

    @property
    def device(self) -> torch.device:
        number = "" if self.device_index is None else f":{self.device_index}"
        return torch.device(self.host.accelerator + number)

    def cache(
        self,
        mode: CacheMode = "auto",
        folder: str | None = None,
        disk_gb: float | None = None,
        ram_gb: float | None = None,
    ) -> Cache:
        """Return the cache for a dataset that has these `data.cache*` keys."""
        preferred, workers = self.loader.prefer.cache, self.loader.num_workers
        threads = workers if isinstance(workers, int) else 0
        return Cache(mode, folder, disk_gb, ram_gb, preferred, self.host, threads)

    @property
    def stored_preprocessing(self) -> dict[str, Any] | None:
        """The checkpoint's preprocessing, which the samples must match, or None for a new run."""
        if self.new_input:
            return self.new_input.model.preprocessing
        return None if self.history.is_new_run else self.history.preprocessing
