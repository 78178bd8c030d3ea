"""`stoker.cached`: make each sample of a Dataset once."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from stoker.console import progress_bar
from stoker.data.loader import AUTO, DataLoader
from stoker.data.packing import CachedDataset, Packer
from stoker.errors import UserError
from stoker.loading import cache
from stoker.loading.identity import identity_of
from stoker.loading.worker import seeded_globals

SPOT_CHECKS = 16  # So many samples are made afresh at each start, and compared.
_BUILD_BATCH = 16
_WORTH_WORKERS_S = 5  # A shorter build would be over before spawned workers had started.


def cached(
    dataset: Any,
    transform: Callable[[Any], Any] | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> CachedDataset:
    """The same samples from a mapped file, with `transform` applied on every read.

    `transform` is given the whole sample. One of torchvision's first version, or of albumentations,
    is given its image: the sample's first part, or its entry `image`.
    """
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, IterableDataset) or not len(dataset):
        raise UserError(
            f"A {type(dataset).__name__} cannot be cached, as it has no numbered samples. Give a "
            "Dataset with __len__ and __getitem__ that is not empty."
        )
    name, count, packer = type(dataset).__name__, len(dataset), Packer()
    identity = identity_of(dataset, count)  # First, as reading may leave its mark on the Dataset.
    packed = _Packed(dataset, packer)
    rows = np.linspace(0, count - 1, SPOT_CHECKS).round().astype(int).tolist()
    started = time.perf_counter()
    with seeded_globals(0):
        fresh = {row: packed[row] for row in rows}
    is_long = (time.perf_counter() - started) * count / len(rows) > _WORTH_WORKERS_S
    options: Any = {"num_workers": AUTO if is_long else 0, "pin_memory": False, "seed": 0}

    def every_sample() -> Iterator[np.ndarray]:
        _refuse_if_random(name, fresh, packed, rows)
        with (
            DataLoader(packed, _BUILD_BATCH, collate_fn=list, **options) as loader,
            progress_bar(f"caching {name}", count) as bar,
        ):
            for samples in loader:
                yield from samples
                bar.update(len(samples))

    def still_valid(entry: cache.Entry) -> bool:
        return all(np.array_equal(entry[row], sample) for row, sample in fresh.items())

    size = count * sum(map(len, fresh.values())) // len(fresh)
    place = f"{type(dataset).__module__}.{name}", count
    folder = cache.cache_folder(os.fspath(cache_dir) if cache_dir else None)
    folder /= cache.entry_name("samples", (place, identity))
    entry = cache.open_or_build(folder, every_sample, lambda: size, still_valid)
    _refuse_if_random(name, fresh, entry, list(fresh))
    return CachedDataset(dataset, entry, packer, _for_samples(transform))


class _Packed(Dataset):
    def __init__(self, dataset: Any, packer: Packer) -> None:
        self.dataset, self.packer = dataset, packer

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.packer.pack(self.dataset[row])


def _refuse_if_random(name: str, first: dict[int, np.ndarray], again: Any, rows: list[int]) -> None:
    with seeded_globals(1):
        differing = next((row for row in rows if not np.array_equal(first[row], again[row])), None)
    if differing is not None:
        raise UserError(
            f"{name} gives two different answers for item {differing}, so it has random "
            "augmentation inside, which a cache would freeze. Take that out, and pass it as "
            "`transform`."
        )


def _for_samples(transform: Any) -> Any:
    """torchvision's second version takes whole samples, as a function of the user's does."""
    home = type(transform).__module__
    if home.startswith("albumentations."):
        return partial(_of_image, partial(_by_albumentations, transform))
    is_first_version = home.startswith("torchvision.") and ".v2" not in home
    return partial(_of_image, transform) if is_first_version else transform


def _by_albumentations(transform: Any, image: Any) -> Any:
    return transform(image=np.array(image))["image"]


def _of_image(transform: Callable[[Any], Any], sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return {**sample, "image": transform(sample["image"])}
    if isinstance(sample, list | tuple):
        return getattr(sample, "_make", type(sample))([transform(sample[0]), *sample[1:]])
    return transform(sample)
