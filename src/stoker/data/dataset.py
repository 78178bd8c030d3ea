"""Any map-style Dataset. Its batches pass through untouched."""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Lt
from torch.utils.data import IterableDataset, Subset, default_collate

from stoker.console import log
from stoker.data.base import DataSummary, InputRow
from stoker.data.sample_data import SampleData
from stoker.errors import UserError, some_of
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.samples import Samples
from stoker.loading.balance import Weighted
from stoker.loading.batch import batch_digest, same_tensors, tensor_bytes
from stoker.loading.datasets import BatchSamplerPlan, DatasetFetcher, TorchSampler
from stoker.loading.host import Host
from stoker.loading.pickling import is_defined_in_notebook
from stoker.loading.plan import Schedule, Shuffle
from stoker.loading.settings import LoaderRequest
from stoker.loading.stamps import sampled_contents
from stoker.loading.worker import Fetcher, fetch_here
from stoker.paths import absolute
from stoker.samples.digests import digest_of
from stoker.samples.hold_out import HoldOut, Seen
from stoker.samples.labels import NO_LABEL
from stoker.samples.splitter import Splitter
from stoker.samples.tree import Tree


class DatasetData(SampleData):
    """Up to three map-style Datasets, or `Samples`. The arguments are the keys of `data=custom`."""

    def __init__(
        self,
        *,
        loader: LoaderRequest,
        sampler: Any,
        train: Any,
        val: Any = None,
        test: Any = None,
        root: str | None = None,  # For the Datasets' own settings to refer to.
        val_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        folds: Annotated[int, Ge(2)] | None = None,
        fold: Annotated[int, Ge(0)] = 0,
        classes: Annotated[int, Ge(2)] | list[str | int] | None = None,
        collate_fn: Any = None,
        batch_sampler: Any = None,
        seed: int = 0,
        host: Host | None = None,
    ) -> None:
        super().__init__(loader, sampler, seed, host)
        given = {"train": train, "val": val, "test": test}
        self.datasets = {split: _checked(split, d) for split, d in given.items() if d is not None}
        self.splitter, self.batch_sampler = Splitter(val_share, folds, fold, seed), batch_sampler
        self.collate, self.root = _named("collate_fn", collate_fn) or default_collate, root
        names = range(classes) if isinstance(classes, int) else classes or classes_of(train)
        note = getattr(train, "sample_note", None)
        self.summary = DataSummary(
            type(train).__name__, list(map(str, names)), is_sample=bool(note), sample_note=note
        )

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        train = self.datasets["train"]
        self._check_splits_agree()
        if "val" in self.datasets and self.splitter.folds:
            raise UserError("data.val and data.folds both choose what validates. Remove one.")
        if isinstance(train, Samples):
            self._digest, self._keys = train.digest(), train.digests()
            labels, strata = train.targets, train.strata()
        else:  # To load every sample would take too long, so a sample is known by its place.
            labels = labels_of(train, len(self.classes))
            self._digest, strata = digest_of(type(train).__name__, labels), labels.clip(0)
            self._keys = np.arange(len(train), dtype=np.uint64) + int(self._digest[-15:], 16)

        items = {split: np.arange(len(dataset)) for split, dataset in self.datasets.items()}
        if "val" not in items:
            hold_out = HoldOut(self.splitter_for_run(self.splitter), self.seen)
            held = hold_out.held(strata, self._keys)
            items |= {"train": np.flatnonzero(~held), "val": np.flatnonzero(held)}
        self._items = {split: rows for split, rows in items.items() if len(rows)}
        fetchers = self._sample_fetchers() if isinstance(train, Samples) else self._item_fetchers()

        plans: dict[str, Schedule] = {
            split: self.plan(split, np.full(len(rows), NO_LABEL))
            for split, rows in self._items.items()
            if split != "train"
        }
        plans["train"] = self._training_plan(labels[self._items["train"]])
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size // min(2, len(train))
        code = [*self.datasets.values(), self.collate]
        code += train.fields.values() if isinstance(train, Samples) else ()
        self.serve(
            plans, fetchers, batch_bytes, defined_in_notebook=any(map(is_defined_in_notebook, code))
        )

    def _sample_fetchers(self) -> Mapping[str, Fetcher]:
        train = self.datasets["train"]
        if self.collate is not default_collate:
            raise UserError("The fields of Samples make their own batches. Leave out collate_fn.")
        splits = {split: self._dataset_of(split).only(rows) for split, rows in self._items.items()}
        if train.labels is not None:  # Otherwise the module is one that needs no labels.
            self.targets, self.summary.targets = train.labels.targets, train.labels.targets.kind
            self.summary.unlabelled = [split for split in splits if splits[split].labels is None]
        self._example = fetch_here(SampleFetcher(train.fields), np.arange(min(2, len(train))))
        return self.fetchers_of(splits)

    def _item_fetchers(self) -> Mapping[str, Fetcher]:
        train = self.datasets["train"]
        first = np.arange(min(2, len(train)))
        # The real fetchers are made afterwards, to find transforms that are made on first use.
        self._example = fetch_here(DatasetFetcher(train, first, self.collate), first)
        if "val" in self._items and "val" not in self.datasets:
            self._warn_if_augmented(DatasetFetcher(train, first, self.collate), first)
        return {
            split: DatasetFetcher(self._dataset_of(split), rows, self.collate)
            for split, rows in self._items.items()
        }

    def _dataset_of(self, split: str) -> Any:
        return self.datasets.get(split, self.datasets["train"])

    def model_facts(self) -> dict[str, Any]:
        return super().model_facts() | sizes_in(self._example, len(self.classes))

    def fingerprint(self) -> str:
        return self._digest

    def version(self) -> str:
        """A Dataset's contents show only in its labels, its first samples and some of its files."""
        if self.splits:
            return digest_of([samples.digest() for samples in self.datasets.values()])
        root, files = absolute(self.root) if self.root else None, list[str]()
        if root and root.exists():
            files = list(Tree().files_under(root)) if root.is_dir() else [str(root)]
        sizes = [len(dataset) for dataset in self.datasets.values()]
        contents = len(files), sampled_contents([*map(os.fsencode, files)])
        return digest_of(self._digest, self.classes, sizes, batch_digest(self._example), contents)

    def keys_of(self, split: str) -> np.ndarray | None:
        if split in self.splits:
            return self.splits[split].digests()
        is_of_training = split in self._items and self._dataset_of(split) is self.datasets["train"]
        return self._keys[self._items[split]] if is_of_training else None

    def seen_in_training(self) -> Seen:
        if "val" in self.datasets:
            return self._with_earlier_samples(Seen(self.keys_of("train")))
        held_by = self.splitter.describe(is_grouped=False)
        now = Seen(self.keys_of("train"), self.keys_of("val"), held_by=held_by)
        return self._with_earlier_samples(now)

    def input_rows(self, split: str) -> Iterator[InputRow]:
        return islice(super().input_rows(split), self.summary.counts[split])

    def sample_name(self, split: str, row: int) -> str:
        if split in self.splits:
            return super().sample_name(split, row)
        whose = split if split in self.datasets else "train"
        return f"{whose} sample {self.source_row(split, row)}"

    def source_row(self, split: str, row: int) -> int:
        return int(self._items[split][row])

    def _warn_if_augmented(self, fetcher: DatasetFetcher, rows: np.ndarray) -> None:
        if not same_tensors(self._example, fetch_here(fetcher, rows, seed=1)):
            log.warning(
                f"{self.summary.name} gives a sample differently each time, so the part that is "
                "held out is scored with training's random transforms. For steady scores, give "
                "data.val a Dataset that has none."
            )

    def _training_plan(self, labels: np.ndarray) -> Schedule:
        dataset, items = self.datasets["train"], self._items["train"]
        if isinstance(self.sampler, Weighted) and (labels[0] == NO_LABEL or self.batch_sampler):
            raise UserError(
                "A weighted sampler needs a Dataset with `classes` and `targets`, which lists "
                "every sample's class, and no data.batch_sampler. Otherwise pass sampler=shuffle."
            )
        if not hasattr(self.sampler, "order"):
            self.sampler = TorchSampler(_over(dataset, items, "sampler", self.sampler))
        # An order that the user has chosen is kept, even if it costs padding.
        may_bucket = bool(self.splits) and isinstance(self.sampler, Shuffle | Weighted)
        plan = self.plan("train", labels, self.splits["train"].lengths() if may_bucket else None)
        if self.batch_sampler is None:
            return plan
        sampler = _over(dataset, items, "batch_sampler", self.batch_sampler)
        return BatchSamplerPlan(sampler, len(labels), self.seed)

    def _check_splits_agree(self) -> None:
        """ImageFolder, for one, numbers each split's classes by itself."""
        if len({isinstance(dataset, Samples) for dataset in self.datasets.values()}) > 1:
            raise UserError("Some splits are Samples, and some are not. Make them all one kind.")
        known = classes_of(self.datasets["train"])
        for split, dataset in self.datasets.items():
            if known and (own := classes_of(dataset)) and own != known[: len(own)]:
                raise UserError(
                    f"data.{split} numbers its classes as {some_of(own)}, and data.train as "
                    f"{some_of(known)}, so their labels would be mixed up. Give them one list."
                )


def sizes_in(batch: Any, num_classes: int) -> dict[str, Any]:
    """A network's `input_shape` and `num_outputs`, as far as a batch shows them."""
    inputs, targets = batch, None
    if isinstance(batch, Mapping):
        inputs = batch.get("image", batch.get("input"))
        targets = batch.get("label", batch.get("target"))
    elif isinstance(batch, list | tuple):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    sizes: dict[str, Any] = {}
    if isinstance(inputs, torch.Tensor):
        sizes["input_shape"] = list(inputs.shape[1:])
    if num_classes:
        sizes["num_outputs"] = num_classes
    elif isinstance(targets, torch.Tensor):
        sizes["num_outputs"] = targets[0].numel()
    return sizes


def _checked(split: str, dataset: Any) -> Any:
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, IterableDataset | str | dict):
        raise UserError(
            f"data.{split} is a {type(dataset).__name__}, and must be a Dataset with __len__ and "
            f"__getitem__. Name its class, as in data.{split}._target_=my_module.MyDataset."
        )
    if not len(dataset):
        raise UserError(f"data.{split} ({type(dataset).__name__}) is empty. Check its settings.")
    return dataset


def classes_of(dataset: Any) -> list[Any]:
    """The names of a Dataset's classes, if it lists them."""
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    return [] if classes is None else list(classes)


def labels_of(dataset: Any, num_classes: int) -> np.ndarray:
    """Each sample's class, if the Dataset lists them. Loading every sample would take too long."""
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset, num_classes)[np.asarray(dataset.indices)]
    listed = getattr(dataset, "targets", getattr(dataset, "labels", ())) if num_classes else ()
    try:
        labels = np.asarray(listed)
    except ValueError:  # Each sample has a list of its own length.
        labels = np.empty(0)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
        return np.full(len(dataset), NO_LABEL)
    if not 0 <= labels.min() <= labels.max() < num_classes:
        raise UserError(
            f"The targets of data.train run from {labels.min()} to {labels.max()}, and there are "
            f"{num_classes} classes. Number them from 0, or correct data.classes."
        )
    return labels.astype(np.int64)


def _named(key: str, value: Any) -> Any:
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"data.{key}={value} cannot be imported: {error}.") from error


def _over(dataset: Any, items: np.ndarray, key: str, sampler: Any) -> Any:
    """The sampler itself, or what a class or function makes when given the training Dataset."""
    sampler, whole = _named(key, sampler), len(items) == len(dataset)
    if callable(sampler):
        sampler = sampler(dataset if whole else _Part(dataset, items.tolist()))
    elif not whole:
        raise UserError(
            f"data.{key} was built without knowing which samples are held out for validation. Give "
            "it `_partial_: true` so that it is passed the Dataset, or set data.val or "
            "data.val_share=0."
        )
    if not hasattr(sampler, "__len__"):
        raise UserError(f"data.{key} needs a __len__, which the schedule is made from.")
    return sampler


class _Part(Subset):
    """What is left for training. A list with one entry a sample, such as `targets`, is cut too."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("dataset"), name)
        listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not listed or len(value) != len(self.dataset):  # type: ignore[arg-type]
            return value
        cut = (
            [value[n] for n in self.indices]
            if isinstance(value, list | tuple)
            else value[self.indices]
        )
        setattr(self, name, cut)
        return cut
