"""What every data module shares: resolved loader settings, one engine, and the Trainer's hooks."""

import math
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from stoker.console import log, size
from stoker.errors import SampleError, UserError
from stoker.labels import NO_LABEL
from stoker.loading.batch import to_device
from stoker.loading.cache import CacheMode, CacheUnavailable, Mappable
from stoker.loading.host import Host, detect_host
from stoker.loading.loader import Engine, Loader, make_engine
from stoker.loading.plan import Plan, Sampler, Schedule, Sequential
from stoker.loading.settings import LoaderRequest, Preferences, Settings, Workload, resolve
from stoker.loading.stages import stage
from stoker.loading.worker import Fetcher

FAULTS_SHOWN = 50


@dataclass
class DataSummary:
    """The `data` part of `result.json`."""

    name: str
    classes: list[str]
    counts: dict[str, int] = field(default_factory=lambda: {"train": 0, "val": 0, "test": 0})
    cache: str = "none"
    cache_bytes: int = 0
    cached_share: float | None = None  # Of the images, if the cache holds only a part.
    is_sample: bool = False
    sample_note: str | None = None
    skipped: int = 0
    skipped_samples: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)  # In training; empty if unknown.
    unlabelled: list[str] = field(default_factory=list)  # Splits that cannot be scored.


class DataModule(LightningDataModule):
    """A subclass's `setup` sets `summary` and calls `serve` with a plan and a fetcher a split."""

    summary: DataSummary
    settings: Settings

    def __init__(
        self,
        loader: LoaderRequest,
        sampler: Sampler,
        seed: int,
        host: Host | None,
        cache: CacheMode = "none",
    ) -> None:
        super().__init__()
        self.sampler, self.seed = sampler, seed
        self.cache = loader.prefer.cache if cache == "auto" else cache
        self._may_skip_cache = cache == "auto"
        self.request, self.host = loader, host or detect_host()
        self.plans: dict[str, Schedule] = {}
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

    def fingerprint(self) -> str | None:
        """Changes when the training data does, so that a resumed run can say so."""
        return None

    def version(self) -> str | None:
        """Changes when any split does, so that a sweep can tell which jobs are out of date."""
        return self.fingerprint()

    def model_facts(self) -> dict[str, Any]:
        """What a network or LightningModule is given, if it has a parameter of that name."""
        facts = {"num_classes": len(self.classes), "class_counts": self.summary.class_counts}
        return {name: value for name, value in facts.items() if value}

    def report(self) -> dict[str, Any]:
        """Further parts of `result.json`, once training has ended."""
        return {}

    def plain_loader(self, split: str) -> Loader:
        """Every sample of a split once, with no augmentation that can be left out."""
        labels = np.zeros(self.summary.counts[split], np.int8)
        plan = Plan(labels, Sequential(), self.request.batch_size, self.seed, train=False)
        return self._loader_without_processes(plan, self.fetchers[split])

    def sample_name(self, split: str, row: int) -> str:
        """What to call a sample in a report."""
        return f"{split} sample {row}"

    def on_sample_error(self, error: SampleError) -> None:
        """A chance to raise a fuller error when a sample turns out to be unreadable."""

    def cache_failed(self, error: CacheUnavailable, instead: str) -> None:
        """Go on with no cache, unless the user asked for one."""
        if not self._may_skip_cache:
            raise error
        log.warning(f"{error.cause} {instead} instead; see data.cache_dir.")
        self.cache = "none"

    def settle_cache(self, entries: Sequence[Mappable], ram_budget: float = math.inf) -> int:
        """Bring into RAM what was asked for and fits there, and return the entries' size."""
        total, room = sum(entry.nbytes for entry in entries), min(ram_budget, self.host.spare_ram)
        if self.cache == "memory":
            held = 0
            for entry in entries:
                held += entry.load_into_memory(int(room) - held)
            self.host = replace(self.host, available_ram=self.host.available_ram - held)
            if total > room:
                tell = log.info if room == ram_budget else log.warning
                tell(f"RAM holds {size(held)} of the cache's {size(total)}; the rest is mapped.")
                self.cache = "disk"
        self.cache = "disk" if self.cache == "auto" else self.cache
        return total

    def plan(self, split: str, labels: np.ndarray, lengths: np.ndarray | None = None) -> Plan:
        """A split's plan, which also enters its size in the summary."""
        train, request = split == "train", self.request
        self.summary.counts[split] = len(labels)
        if train and self.classes and labels.min() != NO_LABEL:
            self.summary.class_counts = np.bincount(labels, minlength=len(self.classes)).tolist()
        sampler = self.sampler if train else Sequential()
        return Plan(
            labels, sampler, request.batch_size, self.seed, train, request.drop_last, lengths
        )

    def serve(
        self,
        plans: Mapping[str, Schedule],
        fetchers: Mapping[str, Fetcher],
        batch_bytes: int,
        nearly_free: bool = False,
        **traits: bool,
    ) -> None:
        """`traits` are the other fields of a `Workload`."""
        suits_threads = all(fetcher.suits_threads for fetcher in fetchers.values())
        self.workload = Workload(suits_threads, batch_bytes, nearly_free, **traits)
        self.plans, self.fetchers = dict(plans), dict(fetchers)
        self.use(self.request)

    def use(self, request: LoaderRequest) -> None:
        """Serve the same batches with other loader settings."""
        self.close()
        self.request, self.settings = request, resolve(request, self.host, self.workload)
        if request.backend:
            self._engine = pkgutil.resolve_name(request.backend)(self)
        else:
            self._engine = make_engine(self.fetchers, self.settings)
        self.loaders = {
            split: Loader(split, plan, self._engine, on_sample_error=self.on_sample_error)
            for split, plan in self.plans.items()
        }
        if "train" in self.loaders:
            self.loaders["train"].position = self._trainer_position

    def train_dataloader(self) -> Loader:
        loader = self._for_this_rank(self.loaders["train"])
        ranks, count = loader.plan.ranks, self.summary.counts["train"]
        if count < ranks or not len(loader.plan):
            raise UserError(f"{count} training samples are too few for {ranks} devices. Use fewer.")
        return loader

    def val_dataloader(self) -> Loader | list[Loader]:
        return self._for_this_rank(self.loaders["val"]) if "val" in self.loaders else []

    def test_dataloader(self) -> Loader | list[Loader]:
        return self._for_this_rank(self.loaders["test"]) if "test" in self.loaders else []

    def predict_dataloader(self) -> Loader | list[Loader]:
        """The test split in its own order, so that predictions line up with the file."""
        test = self.test_dataloader()
        return test if isinstance(test, list) else replace(test, plan=test.plan.in_order())

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        with stage("transfer"):
            return to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        with stage("prepare"):
            batch = self.prepare_batch(batch, train=bool(self.trainer and self.trainer.training))
            # Lightning has done this for `bf16-true` already, but while the images were bytes.
            return self.trainer.precision_plugin.convert_input(batch) if self.trainer else batch

    def on_exception(self, exception: BaseException) -> None:
        if self._engine:
            self._engine.explain(exception)
        self.close()

    def close(self) -> None:
        """Stop the workers. They outlive a stage, so that training's also serve the test."""
        if self._engine:
            self._engine.close()

    def _loader_without_processes(self, plan: Schedule, fetcher: Fetcher) -> Loader:
        settings = resolve(
            LoaderRequest(prefer=Preferences(max_processes=0)), self.host, self.workload
        )
        return Loader(
            "", plan, make_engine({"": fetcher}, settings), on_sample_error=self.on_sample_error
        )

    def _for_this_rank(self, loader: Loader) -> Loader:
        if (trainer := self.trainer) and trainer.world_size != loader.plan.ranks:
            share = {"rank": trainer.global_rank, "ranks": trainer.world_size}
            loader.plan = self.plans[loader.split] = replace(loader.plan, **share)  # type: ignore[type-var]
        return loader

    def _trainer_position(self) -> tuple[int, int] | None:
        """From the batches that were trained on, never from those that were prefetched."""
        trainer = self.trainer
        if not trainer or trainer.state.fn != TrainerFn.FITTING or trainer.state.stopped:
            return None
        return trainer.current_epoch, trainer.fit_loop.epoch_loop.batch_progress.current.completed


def report_faults(faults: list[str], skip: bool = False, count: int | None = None) -> None:
    """Refuse the samples that cannot be read, or warn. `count` is for a list that was cut short."""
    if not faults:
        return
    count = count or len(faults)
    lines = [f"{count:,} sample{'s' * (count > 1)} that cannot be read:", *faults[:FAULTS_SHOWN]]
    if count > FAULTS_SHOWN:
        log.debug("\n  ".join(["The unreadable samples:", *faults]))
        lines.append(f"and {count - FAULTS_SHOWN:,} more; a run's log lists {len(faults):,}")
    listed = "\n  ".join(lines)
    if not skip:
        raise UserError(
            f"The data has {listed}\n"
            "Mend or replace them, or pass data.on_error=skip to go on without them."
        )
    log.warning(f"Skipping {listed}")
