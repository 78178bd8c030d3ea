"""The base class of data modules that serve `Samples`, with `data=arrays` and `data=custom`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from annotated_types import Ge
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden

from stoker.cache.cache import CacheMode
from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.parallel import stage
from stoker.images.device import ModelInputs
from stoker.loading.context import Context
from stoker.loading.dataset_samples import DatasetSamples, as_sampler, may_bucket
from stoker.loading.loader import DataLoader
from stoker.loading.plan import Plan, Sampler, Sequential, Shuffle
from stoker.loading.pool import WorkerPool
from stoker.loading.samplers import PlanSampler
from stoker.loading.served import PassOptions
from stoker.loading.settings import LoaderRequest, Preferences
from stoker.readers.arrays import ArrayOptions, read_arrays
from stoker.readers.datasets import read_datasets
from stoker.readers.splits import (
    DataSummary,
    Fold,
    Folds,
    Share,
    Splits,
    check,
    hold_out,
    summarise,
)
from stoker.samples.batch import to_device
from stoker.samples.samples import Samples
from stoker.training.batches import inputs_of, targets_of

# Lightning takes an empty list to mean that a split has no loader.
SplitLoader = DataLoader[Any] | list[DataLoader[Any]]
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class DataModule(LightningDataModule):
    """The base class of the LightningDataModules that use Stoker's loader.

    A subclass reads its splits in `setup`, and passes them to `serve`. Each rank then gets its
    shard, and a resumed run starts at the right step. Every batch is moved to the device, where
    `prepare_batch` finishes it.

    Args:
        context: The run's seed, loader settings and host. The run supplies this argument.

    Example:
        >>> class MyData(stoker.DataModule):
        ...     def setup(self, stage=None):
        ...         if not self.is_set_up:
        ...             splits = read_datasets({"train": MyDataset()}, self.context)
        ...             hold_out(splits, val_share=0.1)
        ...             self.serve(splits, Shuffle())
    """

    # The `data=` option that reads new input for a model that was trained on this data.
    data_option: ClassVar[str] = "arrays"
    is_set_up = False
    # If True, a batch is (inputs, labels) instead of a dict, for a module that unpacks its batch.
    gives_pairs = False
    # If True, a batch contains a network's cached features, for a linear probe.
    gives_features = False

    # A batch's `index` refers to the samples of these splits.
    splits: Splits
    # The workers that all splits share, and their `settings`.
    loaders: WorkerPool
    sampler: Any
    summary: DataSummary
    # The fields of these samples prepare the batches of every split.
    _preparer: Samples

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def setup(self, stage: str | None = None) -> None:
        """Read the data and `serve` it. Lightning calls this again for each stage."""
        raise NotImplementedError

    def serve(self, splits: Splits, sampler: Any, bucket: bool = False) -> None:
        """Check the splits for leaked samples, and create their loaders.

        Args:
            splits: The splits, as a reader returns them.
            sampler: The sampler that orders the training samples.
            bucket: If True, samples of similar lengths share a batch.
        """
        if not splits:
            raise UserError(f"{splits.name} contains no samples for this model. Check the path.")
        self.splits, overlap = splits, check(splits)
        self._make_loaders(splits, sampler, bucket)
        self.summary, self.is_set_up = summarise(splits, overlap), True

    def serve_features(self, features: Mapping[str, Samples]) -> None:
        """Serve a network's cached features from now on. These batches need no preparation."""
        self.close()
        self.gives_features = True
        self.context.loader = replace(self.loaders.request, backend=None)
        self._make_loaders(features, self.sampler, bucket=False)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        """Finish a batch on its device, for example by normalising and mixing its images.

        Under a Trainer, this is called after the batch has been moved to the device.
        """
        # A backend such as DALI has already done everything except MixUp and CutMix.
        is_prepared = bool(self.loaders.request.backend)
        return self._preparer.prepare(batch, train, is_prepared, partial(self._seed_of, batch))

    def close(self) -> None:
        """Stop the workers. Another loop would start new workers."""
        for loader in self._by_split.values() if self.is_set_up else ():
            loader.close()

    @property
    def classes(self) -> list[str]:
        """The names of the classes or tags. A label is an index into this list."""
        return self.summary.classes

    @property
    def datamodule(self) -> "DataModule":
        """The LightningDataModule to pass to a Trainer, which is this object itself."""
        return self

    def can_score(self, split: str) -> bool:
        """Return True if the split exists and has labels."""
        return split in self.splits and split not in self.splits.unlabelled

    def dataloader(self, split: str) -> SplitLoader:
        """Return this rank's loader of a split, or an empty list if there is no such split."""
        if (loader := self._by_split.get(split)) is None or not self.trainer:
            return [] if loader is None else loader
        loader.shard(self.trainer.global_rank, self.trainer.world_size)
        limit = getattr(self.trainer, f"limit_{split}_batches")
        is_cut = split != "train" and limit < (len(loader) if isinstance(limit, int) else 1)
        if is_cut and isinstance(loader.plan, Plan):
            # Shuffle a split that is cut short, because its first batches may all be of one class.
            sampler: Any = loader.sampler
            sampler.plan = replace(loader.plan, sampler=Shuffle(), lengths=None)
        return loader

    def loaders_of(self, split: str) -> list[DataLoader[Any]]:
        """Return a split's loader in a list, which is empty if there is no such split."""
        return [self._by_split[split]] if split in self._by_split else []

    def score_as(self, step: str, split: str) -> None:
        """Serve `split` under the name `step`, for a module that implements only that step."""
        self._by_split[step] = self._by_split[split]

    def use(self, request: LoaderRequest) -> None:
        """Serve the same batches with other loader settings."""
        self.close()
        self.loaders.use(request)

    def training_batches(self, epoch: int, may_prepare: bool = False) -> Iterator[tuple[int, Any]]:
        """Yield (number of samples, batch) for one training epoch, without a Trainer."""
        loader = self._by_split["train"]
        with closing(loader.one_pass(epoch, may_prepare and self._lets_workers_prepare)) as batches:
            for batch in batches:
                yield loader.last_count, batch

    def in_order(self, samples: Samples) -> DataLoader[Any]:
        """Return a loader that yields each sample once, without augmentation or processes."""
        request = LoaderRequest(
            self.loaders.request.batch_size, prefer=Preferences(max_processes=0)
        )
        context, on_error = replace(self.context, loader=request), self.splits.on_sample_error
        pool = WorkerPool.for_samples({"val": samples}, context, on_sample_error=on_error)
        return DataLoader.of_split(pool, "val", Sequential(), at_each_pass=PassOptions)

    def loaders_in_order(self) -> Iterator[tuple[str, DataLoader[Any]]]:
        """Yield each split's name, with a loader that yields each sample of the split once."""
        for split, samples in self.loaders.splits.items():
            with self.in_order(samples) as loader:
                yield split, loader

    @contextmanager
    def without_mixing(self) -> Iterator[None]:
        """Disable MixUp and CutMix inside a `with` block."""
        usual = self._preparer
        self._preparer = usual.with_fields(lambda field: field.without_mixing())
        try:
            yield
        finally:
            self._preparer = usual

    def has_early_hook(self, module: LightningModule) -> bool:
        """Return True if a user hook receives each batch before `prepare_batch` does."""
        of_data = (is_overridden(hook, self, DataModule) for hook in _TRANSFER_HOOKS)
        return is_overridden("on_before_batch_transfer", module) or any(of_data)

    # Lightning's hooks.

    def train_dataloader(self) -> SplitLoader:
        return self.dataloader("train")

    def val_dataloader(self) -> SplitLoader:
        return self.dataloader("val")

    def test_dataloader(self) -> SplitLoader:
        return self.dataloader("test")

    def predict_dataloader(self) -> SplitLoader:
        """Return a loader of the test split in its original order, to match the input file."""
        test = self.dataloader("test")
        if isinstance(test, list):
            return test
        sampler = PlanSampler(test.plan.in_order())
        return DataLoader(
            test.dataset, batch_size=test.batch_size, sampler=sampler, collate_fn=test.collate_fn
        )

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        tally = None if self.gives_features else self.splits.tally
        if tally and self.trainer and self.trainer.training:
            # Count before the transfer, because counting afterwards would wait for the GPU.
            tally.count(batch)
        with stage("transfer"):
            return to_device(batch, device)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        trainer = self.trainer
        with stage("prepare"):
            if not self.gives_features:
                batch = self.prepare_batch(batch, train=bool(trainer and trainer.training))
        if not trainer:
            return batch
        # Lightning has already converted the batch for `bf16-true`, but the images were uint8 then.
        batch = trainer.precision_plugin.convert_input(batch)
        if self.gives_pairs and isinstance(batch, Mapping):
            batch = inputs_of(batch), targets_of(batch)
        # Lightning calls this hook on the data module or on the module, and never on both.
        module = trainer.lightning_module
        return batch if module is None else module.on_after_batch_transfer(batch, dataloader_idx)

    def on_exception(self, exception: BaseException) -> None:
        if self.is_set_up:
            self.loaders.close(exception)
            self.close()

    def _make_loaders(self, samples: Mapping[str, Samples], sampler: Any, bucket: bool) -> None:
        cache, on_error = self.splits.cache, self.splits.on_sample_error
        self.loaders = pool = WorkerPool.for_samples(
            samples, self.context, cache, on_sample_error=on_error
        )
        self.sampler, self._has_warned_of_seed = sampler, False
        self._preparer = pool.splits.get("train", next(iter(pool.splits.values())))
        self._by_split = {
            split: DataLoader.of_split(
                pool, split, sampler, bucket, at_each_pass=partial(self._pass_options, split)
            )
            for split in samples
        }

    @property
    def _lets_workers_prepare(self) -> bool:
        """False if a subclass overrides `prepare_batch`, which must then get uint8 images."""
        return type(self).prepare_batch is DataModule.prepare_batch

    def _pass_options(self, split: str) -> PassOptions:
        """Decide where a pass starts, and whether the workers or the device normalise it."""
        if not (trainer := self.trainer) or trainer.state.stopped:
            return PassOptions()
        position = None
        if split == "train" and trainer.state.fn == TrainerFn.FITTING:
            # This counts the batches that were trained on, and not those that were prefetched.
            progress = trainer.fit_loop.epoch_loop.batch_progress
            position = trainer.current_epoch, progress.current.completed
        # If the user has wrapped the loader, the wrapper sees each batch first.
        attribute = "train_dataloader" if split == "train" else f"{split}_dataloaders"
        is_unwrapped = getattr(trainer, attribute) is self._by_split[split]
        is_unseen = is_unwrapped and not self.has_early_hook(trainer.lightning_module)
        return PassOptions(position, is_unseen and self._lets_workers_prepare)

    def _seed_of(self, batch: Any) -> int | None:
        """Return a training batch's seed, even if a user's hook has rebuilt it as a plain dict."""
        latest_index, latest_seed = None, None
        for loader in self.loaders_of("train"):
            (latest_index, latest_seed), loader.last_seed = loader.last_seed, (None, None)
        if (seed := getattr(batch, "seed", None)) is not None:
            return seed
        index = batch.get("index")
        # Comparing indices on a GPU would wait for the GPU. A batch that has already been moved
        # there is always the latest batch.
        if latest_seed is not None and (
            index is None or not index.is_cpu or torch.equal(index, latest_index)  # type: ignore[arg-type]
        ):
            return latest_seed
        if not self._has_warned_of_seed:
            self._has_warned_of_seed = True
            log.warning(
                "A batch has no seed, so its augmentation uses torch's global generator and may "
                "not be reproducible. To change a batch and keep its seed, start from "
                "copy.copy(batch)."
            )
        return None


class ArrayDataModule(DataModule):
    """The data module for samples and targets in `.npy`, `.npz` or `.pt` files (`data=arrays`).

    Args:
        context: The run's seed, loader settings and host. The run supplies this argument.
        inputs: The input format that the model expects. Images are normalised to match it.
        sampler: The sampler that orders the training samples.
        val_share: The fraction of the training data to hold out if there is no validation split.
        folds: The number of cross-validation folds, or None for a single hold-out.
        fold: The fold that is used for validation, counted from 0.
        **options: The fields of `ArrayOptions`, such as `root`, `samples_key` and `targets_key`.

    Example:
        >>> data = stoker.datamodule("data=arrays", "data.root=spectra.npz")
        >>> batch = next(iter(data.train_dataloader()))
    """

    def __init__(
        self,
        context: Context,
        inputs: ModelInputs,
        sampler: Sampler,
        val_share: Share = 0.1,
        folds: Folds = None,
        fold: Fold = 0,
        **options: Annotated[Any, ArrayOptions],
    ) -> None:
        super().__init__(context)
        self.options, self.inputs, self.sampler = ArrayOptions(**options), inputs, sampler
        self.val_share, self.folds, self.fold = val_share, folds, fold

    def setup(self, stage: str | None = None) -> None:
        if not self.is_set_up:
            splits = read_arrays(self.options, self.inputs, self.context)
            hold_out(splits, self.val_share, self.folds, self.fold)
            self.serve(splits, self.sampler)


class CustomDataModule(DataModule):
    """The data module for your own map-style Datasets or `Samples` (`data=custom`).

    Args:
        context: The run's seed, loader settings and host. The run supplies this argument.
        sampler: One of Stoker's samplers, or a PyTorch sampler. A sampler class is called with the
            training samples.
        train: The training Dataset.
        val: The validation Dataset. If None, part of `train` is held out.
        test: The test Dataset.
        root: The folder of the data. The Datasets' settings can refer to it as `${data.root}`.
        val_share: The fraction of `train` to hold out if `val` is None.
        folds: The number of cross-validation folds. It cannot be combined with `val`.
        fold: The fold that is used for validation, counted from 0.
        classes: The class names or the number of classes, if the Dataset has no `classes`.
        collate_fn: A function that merges a list of samples into a batch.
        batch_sampler: A PyTorch batch sampler, or a class that is called with the training samples.
        cache: "disk" or "memory" computes each sample once. The Dataset must then not be random.
        cache_dir: The cache folder. The default is `$STOKER_CACHE`, or the user's cache folder.
        cache_key: A name for this version of the data. With a key, the cache is kept between runs.

    Example:
        >>> data = stoker.datamodule("data=custom", "data.train._target_=my_module.MyDataset")
        >>> batch = next(iter(data.train_dataloader()))
    """

    def __init__(
        self,
        context: Context,
        sampler: Any,
        train: Any,
        val: Any = None,
        test: Any = None,
        root: str | None = None,
        val_share: Share = 0.1,
        folds: Folds = None,
        fold: Fold = 0,
        classes: Annotated[int, Ge(2)] | list[str | int] | None = None,
        collate_fn: Any = None,
        batch_sampler: Any = None,
        cache: CacheMode | None = None,
        cache_dir: str | None = None,
        cache_key: str | int | None = None,
    ) -> None:
        super().__init__(context)
        if val is not None and folds:
            raise UserError("data.val and data.folds both set the validation split. Remove one.")
        given = {"train": train, "val": val, "test": test}
        self.datasets = {split: each for split, each in given.items() if each is not None}
        if train is None and context.history.purpose != "score":
            raise UserError("data.train is null. Name a Dataset with data.train._target_=NAME.")
        self.collate_fn, self.class_names, self.root = collate_fn, classes, root
        self.val_share, self.folds, self.fold = val_share, folds, fold
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.cache, self.cache_dir, self.cache_key = cache or "none", cache_dir, cache_key

    def setup(self, stage: str | None = None) -> None:
        if self.is_set_up:
            return
        given = self.collate_fn, self.class_names, self.root, self.cache, self.cache_dir
        splits = read_datasets(self.datasets, self.context, *given, self.cache_key)
        hold_out(splits, self.val_share, self.folds, self.fold)
        if (train := splits.get("train")) is None:
            return self.serve(splits, Sequential())
        is_whole = len(train) == len(self.datasets["train"])
        if not is_whole and isinstance(train, DatasetSamples) and train.is_augmented():
            log.warning(
                f"{splits.name} returns a different result each time a sample is read, so the "
                "validation split is scored with training's random transforms. For stable scores, "
                "set data.val to a Dataset without random transforms."
            )
        sampler = as_sampler(train, self.sampler, self.batch_sampler, is_whole)
        self.serve(splits, sampler, may_bucket(sampler))
