"""An ordinary LightningDataModule, and what a run can learn about it from its DataLoaders."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_start_method
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader, IterableDataset

from stoker.data.cache import Cache
from stoker.data.context import Context
from stoker.data.dataset import classes_of, labels_of
from stoker.data.loader import DataLoader as EngineLoader
from stoker.data.splits import Splits
from stoker.data.summary import DataSummary
from stoker.errors import UserError
from stoker.loading.batch import batch_digest, samples_in, sizes_in, tensor_bytes
from stoker.loading.cache import cache_folder
from stoker.loading.settings import LoaderRequest, Settings, Workload, resolve
from stoker.loading.stages import stage
from stoker.loading.worker import find_init_fn, seeded_globals
from stoker.private import attach_datamodule, replace_hooks, watch_fetching
from stoker.samples.digests import digest_of
from stoker.samples.labels import NO_LABEL
from stoker.training.datamodule import DataModule
from stoker.training.protocols import Stateful

UNKNOWN: Any = None  # The size of a split that has no length, or that has not been set up.
_SPLITS_OF = {"fit": ["train", "val"], "validate": ["val"]}  # Other stages have their split's name.


class PlainData:
    """Stands beside a LightningDataModule, and answers what tasks ask of a `DataModule`.

    It is set up for `stage` before the Trainer starts, as a network may need its number of classes.
    """

    data_option, gives_pairs, gives_features = "arrays", False, False

    def __init__(self, loaders: "PlainLoaders") -> None:
        self.loaders, self.context, self.meter = loaders, loaders.context, _Meter()
        name, stage, context = type(self.datamodule).__name__, loaders.stage, self.context
        # It has no `Samples`, so the run can list none.
        self.splits = Splits({}, name, context, Cache("none", cache_folder(None), context))
        of_stage = {split: loaders.of(split) for split in _SPLITS_OF.get(stage, [stage])}
        if stage == "fit" and not of_stage["train"]:
            raise UserError(f"{name} has no train_dataloader. Give it one.")
        first = next((found[0] for found in of_stage.values() if found), None)
        dataset, example = getattr(first, "dataset", None), None
        self.summary = summary = DataSummary(name, self._classes(dataset))
        summary.counts["test"] = UNKNOWN if self.can_score("test") else 0
        summary.counts |= {split: count_samples(found) for split, found in of_stage.items()}
        if stage == "fit":
            summary.class_counts = _class_counts(dataset, len(self.classes))
            example = _example_of(first, context.seed)
            sample_bytes = tensor_bytes(example) // max(1, samples_in(example))
            loaders.workload = Workload(False, sample_bytes * loaders.request.batch_size)
        facts = {"num_classes": len(self.classes), "class_counts": summary.class_counts}
        self.splits.input_facts = {name: value for name, value in facts.items() if value}
        self.splits.input_facts |= sizes_in(example, len(self.classes))
        # Its contents show only in its counts and its first samples.
        counts = summary.counts["train"], summary.counts["val"], summary.class_counts
        summary.version = digest_of(self.classes, counts, batch_digest(example))

    @property
    def datamodule(self) -> LightningDataModule:
        return self.loaders.datamodule

    @property
    def classes(self) -> list[str]:
        return self.summary.classes

    def can_score(self, split: str) -> bool:
        return is_overridden(f"{split}_dataloader", self.datamodule)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return self.datamodule.on_after_batch_transfer(batch, 0)

    def close(self) -> None:
        self.loaders.close()

    def _classes(self, dataset: Any) -> list[str]:
        names = classes_of(self.datamodule) or classes_of(dataset)
        count = getattr(self.datamodule, "num_classes", None)
        if isinstance(count, int | np.integer) and count != len(names):
            names = list(range(count))
        return [str(name) for name in names]


Data = DataModule | PlainData  # What a task has, whichever kind the config names.


class PlainLoaders:
    """The DataLoaders of such a data module, with as much of `Loaders` as can apply to them.

    `make` builds the data module from those of the offered `DataLoader` arguments that it names.
    """

    sampler = None

    def __init__(
        self,
        make: Callable[[dict[str, Any]], LightningDataModule],
        context: Context,
        trainer: Trainer,
        stage: str,
    ) -> None:
        self._make, self.context, self._trainer, self.stage = make, context, trainer, stage
        self.workload = Workload(suits_threads=False, batch_bytes=0)
        self._train_loader: Any = None
        self.use(context.loader)

    def use(self, request: LoaderRequest) -> None:
        """Build the data module anew, with these loader settings."""
        self.close()
        if request.engine == "threads" or request.backend:
            raise UserError(
                "This data module makes its own DataLoaders, which have worker processes only. "
                "Pass loader=auto, or let it return a stoker.loader, which has threads."
            )
        settings = resolve(request, self.context.host, self.workload)
        with seeded_globals(self.context.seed):
            self.datamodule = self._make(_dataloader_arguments(request, settings))
        _set_up_early(self.datamodule, self._trainer, self.stage, self.context.seed)
        self.request, self.settings = request, settings
        for loader in self.of(_SPLITS_OF.get(self.stage, [self.stage])[0])[:1]:
            self._note_settings_of(loader)

    def of(self, split: str) -> list[Any]:
        """A split's loaders, of which a data module may have none or several."""
        if not is_overridden(f"{split}_dataloader", self.datamodule):
            return []
        with seeded_globals(self.context.seed):
            return _flattened(getattr(self.datamodule, f"{split}_dataloader")())

    def keep_position(self) -> bool:
        """Whether Lightning stores how far the training loaders have come."""
        return all(isinstance(loader, Stateful) for loader in self.of("train"))

    def training_batches(self, epoch: int, prepared: bool = False) -> Iterator[tuple[int, Any]]:
        if self._train_loader is None:  # It is kept, and so are its workers if they persist.
            self._train_loader = self.datamodule.train_dataloader()
        if isinstance(self._train_loader, list | tuple | Mapping):
            batches = (item[0] for item in CombinedLoader(self._train_loader, "max_size_cycle"))
        else:
            batches = (batch for batch in self._train_loader)
        while True:
            with stage("read"):
                batch = next(batches, None)
            if batch is None:
                return
            yield samples_in(batch) or self.request.batch_size, batch

    def close(self) -> None:
        self._train_loader = None

    def _note_settings_of(self, loader: Any) -> None:
        """The data module has the last word, so its loader's settings are the ones to report."""
        batching: LoaderRequest | DataLoader
        if isinstance(loader, EngineLoader):
            self.settings, batching = loader.loaders.settings, loader.loaders.request
        elif isinstance(loader, DataLoader):
            self.settings, batching = _settings_of(loader, self.settings), loader
        else:
            return
        size = batching.batch_size or self.request.batch_size
        self.request = replace(self.request, batch_size=size, drop_last=batching.drop_last)


class _Meter(Callback):
    """Counts samples and waits, as the engine's own loader does for itself."""

    def __init__(self) -> None:
        self.samples, self.waited_s = 0, 0.0
        self.first_batch_s: float | None = None
        self._asked_at: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch_fetching(trainer, before=self._ask, after=self._receive)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._ask()  # Workers start before the first batch is asked for.

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self.samples += samples_in(batch)

    def _ask(self) -> None:
        self._asked_at = self._asked_at or time.perf_counter()

    def _receive(self) -> None:
        self.waited_s += time.perf_counter() - (self._asked_at or time.perf_counter())
        self._asked_at, self.first_batch_s = None, self.first_batch_s or self.waited_s


def is_map_style(loader: Any) -> bool:
    """Whether this is a DataLoader that makes batches of a Dataset's items by their numbers."""
    is_batching = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batching and not isinstance(loader.dataset, IterableDataset)


def in_order(loader: DataLoader, **options: Any) -> DataLoader:
    """A DataLoader of the same samples, with no shuffling and with no workers unless asked for."""
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **options)


def count_samples(loaders: Any) -> int:
    """The samples of one loader or of several, or `UNKNOWN`."""
    try:
        return sum(len(loader.dataset) for loader in _flattened(loaders))
    except (AttributeError, TypeError):
        return UNKNOWN


def _example_of(loader: Any, seed: int) -> Any:
    """A small batch, made with no workers if it can be."""
    with seeded_globals(seed):
        if is_map_style(loader):
            rows = range(min(2, len(loader.dataset)))
            return next(iter(in_order(loader, batch_sampler=[rows])), None) if rows else None
        if not isinstance(loader, Stateful):
            return next(iter(loader), None)
        state, batch = loader.state_dict(), next(iter(loader), None)  # type: ignore[call-overload]
        loader.load_state_dict(state)
        return batch


def _flattened(loaders: Any) -> list[Any]:
    if isinstance(loaders, CombinedLoader):
        return loaders.flattened
    return [] if loaders is None else CombinedLoader(loaders).flattened


def _dataloader_arguments(request: LoaderRequest, settings: Settings) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "batch_size": request.batch_size,
        "drop_last": request.drop_last,
        "num_workers": settings.num_workers,
        "pin_memory": settings.pin_memory,
        "persistent_workers": settings.persistent_workers,
        "prefetch_factor": settings.prefetch_factor,
        "timeout": settings.timeout,
        "multiprocessing_context": settings.start_method,
    }
    if settings.worker_init_fn:
        arguments["worker_init_fn"] = find_init_fn(settings.worker_init_fn)
    return arguments


def _settings_of(loader: DataLoader, offered: Settings) -> Settings:
    context = loader.multiprocessing_context
    start_method = context.get_start_method() if context else get_start_method()
    actual: dict[str, Any] = {
        "num_workers": loader.num_workers,
        "prefetch_factor": loader.prefetch_factor,
        "pin_memory": loader.pin_memory,
    }
    differing = [name for name, value in actual.items() if value != getattr(offered, name)]
    reasons = offered.reasons | dict.fromkeys(differing, "the data module's choice")
    return replace(
        offered,
        **actual,
        engine="processes",
        persistent_workers=loader.persistent_workers,
        start_method=start_method if loader.num_workers else None,
        reasons=reasons | {"engine": "a DataLoader has no threads"},
    )


def _class_counts(dataset: Any, num_classes: int) -> list[int]:
    with suppress(UserError, TypeError, ValueError):  # Its `targets` may mean anything.
        if (labels := labels_of(dataset, num_classes)).min() != NO_LABEL:
            return np.bincount(labels, minlength=num_classes).tolist()
    return []


def _set_up_early(datamodule: Any, trainer: Trainer, stage: str, seed: int) -> None:
    """Call `prepare_data` and `setup` as the Trainer would, and keep it from doing so again."""
    attach_datamodule(trainer, datamodule)
    if trainer.world_size > 1:
        trainer.strategy.setup_environment()  # A DistributedSampler needs the process group.
    if (trainer.local_rank if datamodule.prepare_data_per_node else trainer.global_rank) == 0:
        with seeded_globals(seed):
            datamodule.prepare_data()
    trainer.strategy.barrier()
    done: list[str] = []
    setup = partial(_set_up_seeded, datamodule, seed, done)
    replace_hooks(datamodule, prepare_data=_do_nothing, setup=setup)
    datamodule.setup(stage)
    done.append(stage)


def _set_up_seeded(datamodule: Any, seed: int, done: list[str], stage: str) -> None:
    """With one seed, a `random_split` is the same on every rank, after a resume and in a test."""
    if done and done.pop() == stage:
        return
    with seeded_globals(seed):
        type(datamodule).setup(datamodule, stage)


def _do_nothing() -> None:
    pass
