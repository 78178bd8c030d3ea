"""The data modules of `data=arrays` and `data=custom`."""

from typing import Annotated, Any

from annotated_types import Ge

from stoker.console import log
from stoker.data.context import Context
from stoker.data.dataset import DatasetSamples, as_sampler, may_bucket
from stoker.data.validation import Fold, Folds, Share, hold_out
from stoker.errors import UserError
from stoker.images.device import ModelInputs
from stoker.loading.cache_front import CacheMode
from stoker.loading.plan import Sampler, Sequential
from stoker.readers.arrays.read import ArrayOptions, read_arrays
from stoker.readers.datasets import read_datasets
from stoker.training.datamodule import DataModule


class ArrayDataModule(DataModule):
    """`data=arrays`: samples and targets in `.npy`, `.npz` or `.pt` files."""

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
    """`data=custom`: up to three map-style Datasets, or `Samples`."""

    def __init__(
        self,
        context: Context,
        sampler: Any,
        train: Any,
        val: Any = None,
        test: Any = None,
        root: str | None = None,  # For the Datasets' own settings to refer to.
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
            raise UserError("data.val and data.folds both choose what validates. Remove one.")
        given = {"train": train, "val": val, "test": test}
        self.datasets = {split: each for split, each in given.items() if each is not None}
        if train is None and context.seen.purpose != "score":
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
                f"{splits.name} gives a sample differently each time, so the part that is held out "
                "is scored with training's random transforms. For steady scores, give data.val a "
                "Dataset that has none."
            )
        sampler = as_sampler(train, self.sampler, self.batch_sampler, is_whole)
        self.serve(splits, sampler, may_bucket(sampler))
