"""Any map-style Dataset. Its batches pass through untouched."""

import os
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Ge, Lt
from torch.utils.data import IterableDataset, Subset, default_collate

from stoker.console import log
from stoker.errors import UserError, some_of
from stoker.loading.balance import Weighted
from stoker.loading.batch import batch_digest, same_tensors, tensor_bytes
from stoker.loading.data import Data, DataSummary, InputRow
from stoker.loading.datasets import BatchSamplerPlan, DatasetFetcher, TorchSampler
from stoker.loading.host import Host
from stoker.loading.pickling import is_defined_in_notebook
from stoker.loading.plan import Schedule
from stoker.loading.settings import LoaderRequest
from stoker.loading.stamps import sampled_contents
from stoker.loading.worker import fetch_here
from stoker.paths import absolute
from stoker.samples.digests import digest_of
from stoker.samples.hold_out import HoldOut, Seen
from stoker.samples.labels import NO_LABEL
from stoker.samples.splitter import Splitter
from stoker.samples.tree import Tree


class DatasetData(Data):
    """Up to three map-style Datasets. The arguments are the `data.*` keys of `data=custom`."""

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
        self._check_classes_agree()
        labels = labels_of(train, len(self.classes))
        parts = {split: (d, np.arange(len(d))) for split, d in self.datasets.items()}
        if "val" in parts and self.splitter.folds:
            raise UserError("data.val and data.folds both choose what validates. Remove one.")
        # To load every sample would take too long, so a sample is known by its place.
        self._digest = digest_of(type(train).__name__, labels)
        if "val" not in parts:
            hold_out = HoldOut(self.splitter_for_run(self.splitter), self.seen)
            held = hold_out.held(labels.clip(0), self._keys(np.arange(len(train))))
            parts |= {"train": (train, np.flatnonzero(~held)), "val": (train, np.flatnonzero(held))}
        fetchers = {s: DatasetFetcher(*p, self.collate) for s, p in parts.items() if len(p[1])}

        plans: dict[str, Schedule] = {}
        for split, fetcher in fetchers.items():
            if split != "train":
                plans[split] = self.plan(split, np.full(len(fetcher.items), NO_LABEL))
        plans["train"] = self._training_plan(fetchers["train"], labels[fetchers["train"].items])
        rows = np.arange(min(2, len(train)))
        # Through a copy, so that the fetcher also finds transforms that are made on first use.
        self._example = fetch_here(replace(fetchers["train"], items=rows), rows)
        if "val" in fetchers and "val" not in self.datasets:
            self._warn_if_augmented(replace(fetchers["train"], items=rows), rows)
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size // len(rows)
        defined_in_notebook = any(
            map(is_defined_in_notebook, [*self.datasets.values(), self.collate])
        )
        self.serve(plans, fetchers, batch_bytes, defined_in_notebook=defined_in_notebook)

    def model_facts(self) -> dict[str, Any]:
        return super().model_facts() | sizes_in(self._example, len(self.classes))

    def fingerprint(self) -> str:
        return self._digest

    def version(self) -> str:
        """A Dataset's contents show only in its labels, its first samples and some of its files."""
        root, files = absolute(self.root) if self.root else None, list[str]()
        if root and root.exists():
            files = list(Tree().files_under(root)) if root.is_dir() else [str(root)]
        sizes = [len(dataset) for dataset in self.datasets.values()]
        contents = len(files), sampled_contents([*map(os.fsencode, files)])
        return digest_of(self._digest, self.classes, sizes, batch_digest(self._example), contents)

    def keys_of(self, split: str) -> np.ndarray | None:
        fetcher: Any = self.fetchers.get(split)
        is_of_training = fetcher is not None and fetcher.dataset is self.datasets["train"]
        return self._keys(fetcher.items) if is_of_training else None

    def seen_in_training(self) -> Seen:
        if "val" in self.datasets:
            return self._with_earlier_samples(Seen(self.keys_of("train")))
        held_by = self.splitter.describe(is_grouped=False)
        now = Seen(self.keys_of("train"), self.keys_of("val"), held_by=held_by)
        return self._with_earlier_samples(now)

    def input_rows(self, split: str) -> Iterator[InputRow]:
        return islice(super().input_rows(split), self.summary.counts[split])

    def sample_name(self, split: str, row: int) -> str:
        whose = split if split in self.datasets else "train"
        return f"{whose} sample {self.source_row(split, row)}"

    def source_row(self, split: str, row: int) -> int:
        return int(self.fetchers[split].items[row])  # type: ignore[attr-defined]

    def _keys(self, items: np.ndarray) -> np.ndarray:
        return items.astype(np.uint64) + np.uint64(int(self._digest[-15:], 16))

    def _warn_if_augmented(self, fetcher: DatasetFetcher, rows: np.ndarray) -> None:
        if not same_tensors(self._example, fetch_here(fetcher, rows, seed=1)):
            log.warning(
                f"{self.summary.name} gives a sample differently each time, so the part that is "
                "held out is scored with training's random transforms. For steady scores, give "
                "data.val a Dataset that has none."
            )

    def _training_plan(self, fetcher: DatasetFetcher, labels: np.ndarray) -> Schedule:
        if isinstance(self.sampler, Weighted) and (labels[0] == NO_LABEL or self.batch_sampler):
            raise UserError(
                "A weighted sampler needs a Dataset with `classes` and `targets`, which lists "
                "every sample's class, and no data.batch_sampler. Otherwise pass sampler=shuffle."
            )
        if not hasattr(self.sampler, "order"):
            self.sampler = TorchSampler(_over(fetcher, "sampler", self.sampler))
        plan = self.plan("train", labels)
        if self.batch_sampler is None:
            return plan
        sampler = _over(fetcher, "batch_sampler", self.batch_sampler)
        return BatchSamplerPlan(sampler, len(labels), self.seed)

    def _check_classes_agree(self) -> None:
        """ImageFolder, for one, numbers each split's classes by itself."""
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


def _over(fetcher: DatasetFetcher, key: str, sampler: Any) -> Any:
    """The sampler itself, or what a class or function makes when given the training Dataset."""
    sampler, whole = _named(key, sampler), len(fetcher.items) == len(fetcher.dataset)
    if callable(sampler):
        sampler = sampler(
            fetcher.dataset if whole else _Part(fetcher.dataset, fetcher.items.tolist())
        )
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
