"""Data for a trained model to score or label: one split, and no training data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.datamodules.base import DataModule, DataSummary
from stoker.errors import UserError
from stoker.images.device import with_normalized_image
from stoker.loading.batch import tensor_bytes
from stoker.loading.host import Host
from stoker.loading.plan import Sequential
from stoker.loading.settings import LoaderRequest
from stoker.loading.worker import Fetcher, fetch_here


@dataclass
class Samples:
    fetcher: Fetcher
    labels: np.ndarray
    name_of: Callable[[int], str]
    faults: list[str] = field(default_factory=list)
    lengths: np.ndarray | None = None


class UnseenData(DataModule):
    def __init__(
        self,
        name: str,
        samples: Samples,
        classes: list[str],
        inputs: Any,
        loader: LoaderRequest,
        host: Host,
    ) -> None:
        super().__init__(loader, Sequential(), 0, host)
        if not len(samples.labels):
            raise UserError(f"{name} holds nothing that this model takes. Check the path.")
        self.samples, self.inputs = samples, inputs
        self.summary = DataSummary(
            name, classes, skipped=len(samples.faults), skipped_samples=samples.faults
        )
        plan = self.plan("test", samples.labels, samples.lengths)
        batch_bytes = tensor_bytes(fetch_here(samples.fetcher, np.arange(1))) * loader.batch_size
        nearly_free = samples.lengths is not None  # They are tokens in memory.
        self.serve({"test": plan}, {"test": samples.fetcher}, batch_bytes, nearly_free)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return with_normalized_image(batch, self.inputs)

    def sample_name(self, split: str, row: int) -> str:
        return self.samples.name_of(row)
