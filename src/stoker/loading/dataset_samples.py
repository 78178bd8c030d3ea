"""Adapters that let a run use a map-style Dataset as `Samples`, and use torch's samplers."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

from stoker.core.errors import UserError, imported
from stoker.core.hashing import digest_of
from stoker.core.host import Host, detect_host
from stoker.core.spawning import is_defined_in_notebook, private_copy
from stoker.loading.context import Context
from stoker.loading.known_datasets import CachedDataset
from stoker.loading.plan import Sampler, Shuffle, Step, Weighted
from stoker.loading.processes import ProcessExecutor
from stoker.loading.samplers import SamplerPlan, TorchSampler
from stoker.loading.settings import LoaderRequest, resolve
from stoker.loading.worker import DatasetFetcher, fetch_here, raising
from stoker.samples.batch import same_tensors, tensor_bytes
from stoker.samples.field import Workload
from stoker.samples.info import SampleInfo
from stoker.samples.label_fields import Labels
from stoker.samples.labels import NO_LABEL
from stoker.samples.samples import Samples

Collate = Callable[[list[Any]], Any]


class DatasetSamples(Samples):
    """A map-style Dataset wrapped as `Samples`. Its batches are whatever `collate` returns.

    Hashing every item would take too long. So training items are identified by their indices, and
    the items of other splits have no ids.
    """

    kind = None

    def __init__(
        self, split: str, dataset: Any, collate: Collate, classes: list[str], context: Context
    ) -> None:
        count, self.is_training = len(dataset), split == "train"
        labels = labels_of(dataset, len(classes) if self.is_training else 0)
        # A run identifies its samples by this hash, so `stoker.cached` must not change it.
        original = dataset.original if isinstance(dataset, CachedDataset) else dataset
        self.fingerprint = digest_of(type(original).__name__, labels)
        places = np.arange(count, dtype=np.uint64) + int(self.fingerprint[-15:], 16)
        origin = SampleInfo(where=split, digests=places)
        super().__init__(origin, label=Labels(labels, "classes", classes))
        self.dataset, self.collate = dataset, collate
        workload = Workload(self.fetcher().suits_threads, 0)
        self._forks = resolve(context.loader, context.host, workload).start_method == "fork"
        self.example = self._first_batch(seed=0) if self.is_training else None

    def __getitem__(self, row: int) -> Any:
        return self.dataset[int(self.index_of(row))]

    def is_augmented(self) -> bool:
        """Return True if the first items differ when they are read with another seed."""
        return not same_tensors(self.example, self._first_batch(seed=1))

    def without(self, ids: np.ndarray) -> tuple[Self, list[str]]:
        return super().without(ids) if self.is_training else (self, [])

    def ids(self) -> np.ndarray | None:
        return super().ids() if self.is_training else None

    def comparable(self) -> None:
        return None

    def digest(self) -> str:
        return self.fingerprint

    def name(self, row: int) -> str:
        return f"{self.origin.where} sample {self.index_of(row)}"

    def original(self, row: int) -> None:
        return None

    def fetcher(self) -> DatasetFetcher:
        return DatasetFetcher(self.dataset, self.index_of(np.arange(len(self))), self.collate)

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(
            self.fetcher().suits_threads,
            tensor_bytes(self.example) * batch_size // min(2, len(self.dataset)),
            defined_in_notebook=any(map(is_defined_in_notebook, (self.dataset, self.collate))),
        )

    def _first_batch(self, seed: int) -> Any:
        return first_batch(self.dataset, self.collate, seed, self._forks)


def first_batch(dataset: Any, collate: Collate, seed: int, forks: bool) -> Any:
    """Return a batch of a Dataset's first two items, and leave no open file in the Dataset.

    Many Datasets open a file on first use. Forked workers would share that file and read each
    other's records, and an open file cannot be sent to spawned workers. So if the loader `forks`, a
    forked worker reads the items. Otherwise they are read from a copy of the Dataset.
    """
    rows = np.arange(min(2, len(dataset)))
    if not forks:
        return fetch_here(DatasetFetcher(private_copy(dataset), rows, collate), rows, seed)
    request = LoaderRequest(engine="processes", num_workers=1, start_method="fork")
    settings = resolve(request, detect_host(), Workload(False, 0))
    engine = ProcessExecutor({"": DatasetFetcher(dataset, rows, collate)}, settings)
    [batch] = raising(engine.run("", iter([Step(rows, seed)])))
    return batch


def as_samples(
    split: str,
    dataset: Any,
    collate_fn: Collate | str | None,
    classes: Sequence[Any] | int | None,
    context: Context,
) -> Samples:
    """Wrap a Dataset as `Samples`, unless it already is. `classes` is a count or the names."""
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, IterableDataset | str | dict):
        raise UserError(
            f"data.{split} is a {type(dataset).__name__}, and must be a Dataset with __len__ and "
            f"__getitem__. Name its class, as in data.{split}._target_=my_module.MyDataset."
        )
    if not len(dataset):
        raise UserError(f"data.{split} ({type(dataset).__name__}) is empty. Check its settings.")
    if isinstance(dataset, Samples):
        if collate_fn:
            raise UserError("The fields of Samples make their own batches. Leave out collate_fn.")
        return dataset
    names = range(classes) if isinstance(classes, int) else classes or classes_of(dataset)
    collate = _named("collate_fn", collate_fn) or default_collate
    return DatasetSamples(split, dataset, collate, [*map(str, names)], context)


def as_sampler(
    samples: Samples, sampler: Any, batch_sampler: Any, is_whole: bool
) -> Sampler | SamplerPlan:
    """Return a Stoker sampler unchanged, or wrap a torch sampler or batch sampler.

    A class or a function is first called with the training samples. `is_whole` is True if no sample
    is held out. Only then do the indices of an already built sampler match the samples.
    """
    if batch_sampler is not None:
        if isinstance(sampler, Weighted):
            raise UserError("A weighted sampler takes no data.batch_sampler. Pass sampler=shuffle.")
        return SamplerPlan(_built("batch_sampler", batch_sampler, samples, is_whole), seed=None)
    if isinstance(sampler, Sampler):
        return sampler
    return TorchSampler(_built("sampler", sampler, samples, is_whole))


def may_bucket(sampler: Sampler | SamplerPlan) -> bool:
    """Return True if samples may be regrouped by length. A user's own order is never changed."""
    return isinstance(sampler, Shuffle | Weighted)


def classes_of(dataset: Any) -> list[Any]:
    """Return a Dataset's class names, or an empty list if it has none."""
    if isinstance(dataset, CachedDataset):
        return classes_of(dataset.original)
    if isinstance(dataset, Subset):
        return classes_of(dataset.dataset)
    classes = getattr(dataset, "classes", None)
    return [] if classes is None else list(classes)


def labels_of(dataset: Any, num_classes: int) -> np.ndarray:
    """Return each sample's class from the Dataset's `targets` or `labels`, or else `NO_LABEL`.

    The samples themselves are not loaded, because that would take too long.
    """
    if isinstance(dataset, CachedDataset):
        return labels_of(dataset.original, num_classes)
    if isinstance(dataset, Subset):
        return labels_of(dataset.dataset, num_classes)[np.asarray(dataset.indices)]
    listed = getattr(dataset, "targets", getattr(dataset, "labels", ())) if num_classes else ()
    try:
        labels = np.asarray(listed)
    except ValueError:  # The samples have lists of different lengths.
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
        return imported(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"data.{key}={value} cannot be imported: {error}.") from error


def _built(key: str, sampler: Any, samples: Samples, is_whole: bool) -> Any:
    sampler = _named(key, sampler)
    dataset: Dataset = samples
    if isinstance(samples, DatasetSamples):
        rows = samples.index_of(np.arange(len(samples))).tolist()
        dataset = samples.dataset if is_whole else _TrainingPart(samples.dataset, rows)
    if callable(sampler):
        sampler = sampler(dataset)
    elif not is_whole:
        raise UserError(
            f"data.{key} was built without knowing which samples are held out for validation. Give "
            "it `_partial_: true` so that it is passed the Dataset, or set data.val or "
            "data.val_share=0."
        )
    if not hasattr(sampler, "__len__"):
        raise UserError(f"data.{key} needs a __len__, to count the steps of an epoch.")
    return sampler


class _TrainingPart(Subset):
    """The training subset of a Dataset. Per-sample lists, such as `targets`, are subset too."""

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("dataset"), name)
        is_list = isinstance(value, list | tuple)
        if not (is_list or getattr(value, "ndim", 0)) or len(value) != len(self.dataset):  # type: ignore[arg-type]
            return value
        cut = [value[row] for row in self.indices] if is_list else value[self.indices]
        setattr(self, name, cut)
        return cut
