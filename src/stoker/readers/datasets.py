"""The reader of `data=custom`: a map-style Dataset, or `Samples`, for each split."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.cache.cache import CacheMode
from stoker.cache.stamps import sampled_contents
from stoker.core.errors import UserError, some_of
from stoker.core.hashing import digest_of
from stoker.core.paths import absolute, refuse_inside_data
from stoker.loading.cached import cached
from stoker.loading.context import Context
from stoker.loading.dataset_samples import Collate, DatasetSamples, as_samples, classes_of
from stoker.loading.settings import resolve
from stoker.loading.worker import fetch_here
from stoker.readers.manifest import Manifest
from stoker.readers.options import DataOptions
from stoker.readers.splits import Splits
from stoker.readers.tree import Tree
from stoker.samples.batch import batch_digest, sizes_in
from stoker.samples.field import Workload
from stoker.samples.samples import Samples


def read_datasets(
    datasets: Mapping[str, Any],
    context: Context,
    collate_fn: Collate | str | None = None,
    classes: Sequence[Any] | int | None = None,
    root: str | None = None,
    cache: CacheMode = "none",
    cache_dir: str | None = None,
    cache_key: str | int | None = None,
) -> Splits:
    """Wrap a map-style Dataset, or `Samples`, for each split.

    Args:
        datasets: The Dataset of each split, by the names `train`, `val` and `test`. The training
            split comes first.
        context: The run's context.
        collate_fn: A function that combines samples into a batch, or its dotted name.
        classes: The class names or the number of classes, if the Dataset has no `classes`.
        root: The folder of the Datasets' files. A sweep uses it to detect that the data has
            changed.
        cache: "disk" or "memory" computes each sample once, so the Dataset must not be random.
        cache_dir: The cache folder.
        cache_key: A name for this version of the data. With a key, the cache is kept between runs.

    Returns:
        The `Samples` of each split.

    Example:
        >>> splits = read_datasets({"train": train_set, "val": val_set}, Context())
    """
    first = next(iter(datasets))
    _check_splits_agree(datasets)
    name, entries = type(datasets[first]).__name__, []
    # The fields of `Samples` are cached already.
    mode: CacheMode = "none" if isinstance(datasets[first], Samples) else cache
    manifest = Manifest(
        DataOptions(cache="disk" if mode == "auto" else mode, cache_dir=cache_dir), context
    )
    if manifest.cache.is_on:
        refuse_inside_data("data.cache_dir", manifest.cache.folder, [root])
        workers = resolve(context.loader, context.host, Workload(False, 0))
        # Starting spawned workers often takes longer than building the cache.
        count = workers.num_workers if workers.start_method == "fork" else None
        datasets = {
            split: cached(each, key=cache_key, cache_dir=cache_dir, num_workers=count)
            for split, each in datasets.items()
        }
        entries = [each.entry for each in datasets.values()]
    train = as_samples(first, datasets[first], collate_fn, classes, context)
    others = {
        s: as_samples(s, d, collate_fn, train.classes, context)
        for s, d in datasets.items()
        if s != first
    }
    note = getattr(datasets[first], "sample_note", None) or None
    splits = manifest.splits(
        name, {first: train, **others}, fingerprint=train.digest(), sample_note=note
    )
    splits.settle_cache(entries)
    # Your code makes these samples, so Stoker cannot prepare new input in the same way.
    splits.preprocessing = {}
    if isinstance(train, DatasetSamples):
        # A Dataset's contents are visible only through its labels, its first samples and some of
        # its files.
        example, sizes = train.example, [len(samples) for samples in splits.values()]
        known = train.digest(), train.classes, sizes, batch_digest(example), _contents_of(root)
        splits.version = digest_of(*known)
    else:
        example = fetch_here(train.fetcher(), np.arange(min(2, len(train))))
        splits.version = digest_of([samples.digest() for samples in splits.values()])
        # If training has no labels, the module needs none, and every split can be scored.
        if train.labels is not None:
            splits.unlabelled = [name for name in splits if splits[name].labels is None]
    splits.input_facts = sizes_in(example, len(train.classes))
    return splits


def _contents_of(root: str | None) -> tuple[int, object]:
    place, files = absolute(root) if root else None, list[str]()
    if place and place.exists():
        files = list(Tree().files_under(place)) if place.is_dir() else [str(place)]
    return len(files), sampled_contents([*map(os.fsencode, files)])


def _check_splits_agree(datasets: Mapping[str, Any]) -> None:
    """Raise an error if the splits differ in type or in how they number their classes.

    ImageFolder, for example, numbers the classes of each split independently.
    """
    if len({isinstance(dataset, Samples) for dataset in datasets.values()}) > 1:
        raise UserError(
            "Some splits are Samples, and some are other Datasets. Use the same kind for every "
            "split."
        )
    known = classes_of(datasets.get("train"))
    for split, dataset in datasets.items():
        if known and (classes := classes_of(dataset)) and classes != known[: len(classes)]:
            raise UserError(
                f"data.{split} numbers its classes as {some_of(classes)}, and data.train as "
                f"{some_of(known)}, so their labels would be mixed up. Use one class list."
            )
