"""What a run tells its data module, apart from the `data.*` keys."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stoker.cache.cache import Cache, CacheMode
from stoker.core.host import Host, detect_host
from stoker.loading.settings import LoaderRequest
from stoker.samples.hold_out import SplitHistory
from stoker.samples.info import ModelSpec


class NewInput(NamedTuple):
    """Samples for a trained model, which a reader gives as a test split in place of the data."""

    model: ModelSpec
    place: str | None  # A file, a folder or a URL. With None the split is empty.
    needs_labels: bool = False


@dataclass
class Context:
    """A data module passes this on to its reader, and seldom needs more of it than the seed."""

    loader: LoaderRequest = field(default_factory=LoaderRequest)
    seed: int = 0
    host: Host = field(default_factory=detect_host)
    history: SplitHistory = field(
        default_factory=SplitHistory
    )  # The samples that the run's checkpoint lists, if any.
    new_input: NewInput | None = None
    device_index: int | None = None  # None is the current device.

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
        """That of the checkpoint which the samples must suit, unless this is a new run."""
        if self.new_input:
            return self.new_input.model.preprocessing
        return None if self.history.is_new_run else self.history.preprocessing
