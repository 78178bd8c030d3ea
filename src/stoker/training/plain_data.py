"""Wrap an ordinary LightningDataModule, and learn about its data from its DataLoaders."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_start_method
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.parallel import stage
from stoker.core.patches import attach_datamodule, replace_hooks
from stoker.loading.context import Context
from stoker.loading.dataset_samples import classes_of, first_batch, labels_of
from stoker.loading.loader import AUTO
from stoker.loading.loader import DataLoader as EngineLoader
from stoker.loading.pool import WorkerPool
from stoker.loading.settings import LoaderRequest, Settings
from stoker.loading.worker import find_init_fn, seeded_globals
from stoker.readers.manifest import Manifest
from stoker.readers.options import DataOptions
from stoker.readers.splits import DataSummary
from stoker.samples.batch import batch_digest, samples_in, sizes_in, tensor_bytes
from stoker.samples.field import Workload
from stoker.samples.labels import NO_LABEL
from stoker.samples.samples import Samples
from stoker.training.datamodule import DataModule
from stoker.training.protocols import Stateful

# The size of a split that has no length, or that has not been set up.
UNKNOWN: Any = None
# The splits that each stage uses. Any other stage has the same name as its split.
_SPLITS_OF = {"fit": ["train", "val"], "validate": ["val"]}


_PASSED_ON = ["num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"]
_PASSED_ON += ["multiprocessing_context", "prefetch_factor", "in_order"]


class PlainData:
    """An adapter that gives an ordinary LightningDataModule the interface of `DataModule`.

    The data module is set up for `stage` before the Trainer starts, because building the network
    may need the number of classes.
    """

    data_option, gives_pairs, gives_features, sampler = "arrays", False, False, None

    def __init__(
        self,
        make: Callable[[dict[str, Any]], LightningDataModule],
        context: Context,
        trainer: Trainer,
        stage: str,
    ) -> None:
        """Build the data module with `make`, which receives a dict of DataLoader arguments."""
        self._make, self.context, self._trainer, self.stage = make, context, trainer, stage
        _refuse_threads(context.loader)
        # This pool only describes the settings, as each of the user's loaders has its own workers.
        self.loaders = WorkerPool({}, context, Workload(suits_threads=False, batch_bytes=0))
        self._train_loader: Any = None
        self.use(context.loader)
        name = type(self.datamodule).__name__
        # An ordinary data module has no `Samples`, so the run cannot list its samples.
        self.splits = Manifest(DataOptions(cache="none"), replace(context, new_input=None)).splits(
            name, {}
        )
        of_stage = {split: self.loaders_of(split) for split in _SPLITS_OF.get(stage, [stage])}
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
            self.loaders.workload = Workload(False, sample_bytes * self.loaders.request.batch_size)
        facts = {"num_classes": len(self.classes), "class_counts": summary.class_counts}
        self.splits.input_facts = {name: value for name, value in facts.items() if value}
        self.splits.input_facts |= sizes_in(example, len(self.classes))
        # The data's version can be hashed only from the classes, the counts and the first samples.
        counts = summary.counts["train"], summary.counts["val"], summary.class_counts
        summary.version = digest_of(self.classes, counts, batch_digest(example))

    @property
    def classes(self) -> list[str]:
        return self.summary.classes

    def can_score(self, split: str) -> bool:
        return is_overridden(f"{split}_dataloader", self.datamodule)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return self.datamodule.on_after_batch_transfer(batch, 0)

    def has_early_hook(self, module: object) -> bool:
        return True

    def without_mixing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _classes(self, dataset: Any) -> list[str]:
        names = classes_of(self.datamodule) or classes_of(dataset)
        count = getattr(self.datamodule, "num_classes", None)
        if isinstance(count, int | np.integer) and count != len(names):
            names = list(range(count))
        return [str(name) for name in names]

    def use(self, request: LoaderRequest) -> None:
        """Rebuild the data module with these loader settings."""
        self.close()
        _refuse_threads(request)
        self.loaders.use(request)
        settings = self.loaders.settings
        with seeded_globals(self.context.seed):
            self.datamodule = self._make(_dataloader_arguments(request, settings))
        _set_up_early(self.datamodule, self._trainer, self.stage, self.context.seed)
        _stand_in_for_dataloaders(self.datamodule, self.context.seed)
        for loader in self.loaders_of(_SPLITS_OF.get(self.stage, [self.stage])[0])[:1]:
            self._note_settings_of(loader)

    def loaders_in_order(self) -> Iterator[tuple[str, Any]]:
        has_test = self.can_score("test")
        for split, set_up_for in (("test", "test"), ("train", "fit"), ("val", None)):
            if has_test and set_up_for:
                self.datamodule.setup(set_up_for)
            for loader in self.loaders_of(split):
                if is_map_style(loader):
                    size, collate = self.loaders.request.batch_size, loader.collate_fn
                    loader = EngineLoader(loader.dataset, size, num_workers=0, collate_fn=collate)
                yield split, loader

    def loaders_of(self, split: str) -> list[Any]:
        """Return a split's loaders as a list. A data module may have none, one or several."""
        if not is_overridden(f"{split}_dataloader", self.datamodule):
            return []
        with seeded_globals(self.context.seed):
            return _flattened(getattr(self.datamodule, f"{split}_dataloader")())

    def training_batches(self, epoch: int, may_prepare: bool = False) -> Iterator[tuple[int, Any]]:
        # Keep the loader between epochs, so that persistent workers are reused.
        if self._train_loader is None:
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
            yield samples_in(batch) or self.loaders.request.batch_size, batch

    def close(self) -> None:
        self._train_loader = None

    def _note_settings_of(self, loader: Any) -> None:
        """Record a loader's actual settings, since the data module may ignore the request."""
        if isinstance(loader, EngineLoader) and not isinstance(loader.dataset, IterableDataset):
            self.loaders.settings = loader.settings
        elif isinstance(loader, DataLoader):
            self.loaders.settings = _settings_of(loader, self.loaders.settings)
        else:
            return
        request = self.loaders.request
        size = loader.batch_size or request.batch_size
        self.loaders.request = replace(request, batch_size=size, drop_last=loader.drop_last)


# The data that a task receives, whichever kind of data module the config names.
Data = DataModule | PlainData


def is_map_style(loader: Any) -> bool:
    """Return True for a DataLoader that makes batches of a Dataset's items by their indices."""
    is_batching = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batching and not isinstance(loader.dataset, IterableDataset | Samples)


def _refuse_threads(request: LoaderRequest) -> None:
    if request.engine == "threads" or request.backend:
        raise UserError(
            "This data module makes its own DataLoaders, which have worker processes only. Pass "
            "loader=auto, or return a stoker.loader from the data module to use threads."
        )


def count_samples(loaders: Any) -> int:
    """Return the total number of samples in one or more loaders, or `UNKNOWN`."""
    try:
        return sum(len(loader.dataset) for loader in _flattened(loaders))
    except (AttributeError, TypeError):
        return UNKNOWN


def _example_of(loader: Any, seed: int) -> Any:
    """Return a small example batch, without starting workers if possible."""
    with seeded_globals(seed):
        if is_map_style(loader):
            if not len(loader.dataset):
                return None
            return first_batch(loader.dataset, loader.collate_fn, seed, _forks(loader))
        if not isinstance(loader, Stateful):
            return next(iter(loader), None)
        state, batch = loader.state_dict(), next(iter(loader), None)  # type: ignore[call-overload]
        loader.load_state_dict(state)
        return batch


def _forks(loader: DataLoader) -> bool:
    if isinstance(loader, EngineLoader):
        return loader.settings.start_method == "fork"
    context = loader.multiprocessing_context
    start_method = context.get_start_method() if context else get_start_method()
    return loader.num_workers > 0 and start_method == "fork"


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
        # Persistent workers would not see changes to the Dataset, so they are never the default.
        "persistent_workers": settings.persistent_workers and not settings.renews_workers,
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
    # A Dataset's `targets` attribute may contain something other than class labels.
    with suppress(UserError, TypeError, ValueError):
        if (labels := labels_of(dataset, num_classes)).min() != NO_LABEL:
            return np.bincount(labels, minlength=num_classes).tolist()
    return []


def _set_up_early(datamodule: LightningDataModule, trainer: Trainer, stage: str, seed: int) -> None:
    """Call `prepare_data` and `setup` as the Trainer would, and stop it from repeating them."""
    attach_datamodule(trainer, datamodule)
    if trainer.world_size > 1:
        # A DistributedSampler needs the process group.
        trainer.strategy.setup_environment()
    if (trainer.local_rank if datamodule.prepare_data_per_node else trainer.global_rank) == 0:
        with seeded_globals(seed):
            datamodule.prepare_data()
    trainer.strategy.barrier()
    done: list[str] = []
    setup = partial(_set_up_seeded, datamodule, seed, done)
    replace_hooks(datamodule, prepare_data=_do_nothing, setup=setup)
    datamodule.setup(stage)
    done.append(stage)


def _stand_in_for_dataloaders(datamodule: LightningDataModule, seed: int) -> None:
    """Make the data module's hooks return `stoker.DataLoader` in place of torch's DataLoader.

    Stoker's loader resumes in mid-epoch, and scores no sample twice on several devices.
    """
    hooks = [f"{split}_dataloader" for split in ("train", "val", "test")]
    replace_hooks(
        datamodule,
        **{
            hook: partial(_our_loaders, getattr(type(datamodule), hook), datamodule, seed)
            for hook in hooks
            if is_overridden(hook, datamodule)
        },
    )


def _our_loaders(hook: Callable[[Any], Any], datamodule: LightningDataModule, seed: int) -> Any:
    loaders = hook(datamodule)
    if isinstance(loaders, CombinedLoader):
        loaders.flattened = [as_stokers(loader, seed) for loader in loaders.flattened]
        return loaders
    return apply_to_collection(loaders, DataLoader, as_stokers, seed)


def as_stokers(loader: Any, seed: int, even_subclass: bool = False) -> Any:
    """Convert a torch DataLoader to a `stoker.DataLoader`. Return any other loader unchanged.

    A subclass may behave differently, so it is converted only with `even_subclass`. A loader of an
    `IterableDataset` is never converted, because a stream cannot seek to a step.
    """
    is_subclass = isinstance(loader, DataLoader) and not isinstance(loader, EngineLoader)
    is_torchs = type(loader) is DataLoader or (even_subclass and is_subclass)
    if not is_torchs or isinstance(loader.dataset, IterableDataset | Samples):
        return loader
    options = {name: getattr(loader, name) for name in _PASSED_ON}
    # Stoker's workers see changes to the Dataset as new workers would, but without the cost of
    # spawning them again.
    options["persistent_workers"] = loader.persistent_workers or AUTO
    if loader.batch_size is None and loader.batch_sampler is not None:
        options["batch_sampler"] = loader.batch_sampler
    else:
        options |= {name: getattr(loader, name) for name in ("batch_size", "sampler", "drop_last")}
    return EngineLoader(loader.dataset, **options, seed=seed)


def _set_up_seeded(datamodule: LightningDataModule, seed: int, done: list[str], stage: str) -> None:
    """Call the data module's `setup` with seeded global generators.

    A `random_split` is then the same on every rank, after a resume, and at test time.
    """
    if done and done.pop() == stage:
        return
    with seeded_globals(seed):
        type(datamodule).setup(datamodule, stage)


def _do_nothing() -> None:
    pass
