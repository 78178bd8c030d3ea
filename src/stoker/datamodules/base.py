"""What every data module shares: resolved loader settings, one engine, and the Trainer's hooks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from stoker.errors import SampleError
from stoker.loading.batch import to_device
from stoker.loading.host import Host, detect_host
from stoker.loading.loader import Engine, Loader, make_engine
from stoker.loading.plan import Plan
from stoker.loading.settings import LoaderRequest, Settings, Workload, resolve
from stoker.loading.worker import Fetcher


@dataclass
class DataSummary:
    """The `data` part of `result.json`."""

    name: str
    classes: list[str]
    counts: dict[str, int]
    cache: str
    cache_bytes: int
    is_sample: bool = False
    sample_note: str | None = None
    skipped: int = 0
    skipped_samples: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)  # Splits that cannot be scored.


class DataModule(LightningDataModule):
    """A subclass's `setup` sets `summary` and calls `serve` with a plan and a fetcher a split."""

    summary: DataSummary
    settings: Settings

    def __init__(self, loader: LoaderRequest, host: Host | None) -> None:
        super().__init__()
        self.request, self.host = loader, host or detect_host()
        self.loaders: dict[str, Loader] = {}
        self._engine: Engine | None = None

    @property
    def classes(self) -> list[str]:
        return self.summary.classes

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        """Finish a batch on its device. Under a Trainer, this is called after the transfer."""
        return batch

    def preprocessing(self) -> dict[str, Any]:
        """How a raw sample becomes a model input, as plain values for the checkpoint."""
        return {}

    def on_sample_error(self, error: SampleError) -> None:
        """A chance to raise a fuller error when a sample turns out to be unreadable."""

    def serve(
        self, plans: Mapping[str, Plan], fetchers: Mapping[str, Fetcher], batch_bytes: int
    ) -> None:
        suits_threads = all(fetcher.suits_threads for fetcher in fetchers.values())
        self.settings = resolve(self.request, self.host, Workload(suits_threads, batch_bytes))
        self._engine = make_engine(fetchers, self.settings)
        self.loaders = {
            split: Loader(split, plan, self._engine, self._trainer_epoch, self.on_sample_error)
            for split, plan in plans.items()
        }

    def train_dataloader(self) -> Loader:
        return self.loaders["train"]

    def val_dataloader(self) -> Loader | list[Loader]:
        return self.loaders.get("val", [])

    def test_dataloader(self) -> Loader | list[Loader]:
        return self.loaders.get("test", [])

    predict_dataloader = test_dataloader

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return self.prepare_batch(batch, train=bool(self.trainer and self.trainer.training))

    def on_exception(self, exception: BaseException) -> None:
        if self._engine:
            self._engine.explain(exception)
        self.close()

    def close(self) -> None:
        """Stop the workers. They outlive a stage, so that training's also serve the test."""
        if self._engine:
            self._engine.close()

    def _trainer_epoch(self) -> int | None:
        trainer = self.trainer
        fitting = trainer and trainer.state.fn == TrainerFn.FITTING and not trainer.state.stopped
        return trainer.current_epoch if trainer and fitting else None
