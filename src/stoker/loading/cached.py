"""`stoker.cached`: make each sample of a Dataset once, and read it from a file from then on."""

import os
import pickle
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from stoker.cache.cache import Cache, Key
from stoker.core.console import progress_bar, tell
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.spawning import private_copy
from stoker.loading.known_datasets import (
    CachedDataset,
    Packer,
    innermost,
    is_torchvisions,
    outline,
    verified_version,
)
from stoker.loading.loader import AUTO, DataLoader
from stoker.loading.sample_transforms import Transform, for_whole_samples
from stoker.loading.worker import (
    albumentations_in,
    global_states,
    reachable_from,
    seed_transforms,
    seeded_globals,
)

# So many samples, spread over the Dataset, are made afresh at each start and compared.
SPOT_CHECKS = 16
_BUILD_BATCH = 16
# A shorter build would be over before spawned workers had started.
_WORTH_WORKERS_S = 5


def cached(
    dataset: Any,
    transform: Transform | None = None,
    *,
    key: str | int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
) -> CachedDataset:
    """Make each sample of a Dataset once, and return a Dataset that reads them from a cache.

    The cache is kept between runs if Stoker can verify it, as it can for torchvision's
    `ImageFolder`, or if you give a `key`. Otherwise the cache lasts for this run.

    Args:
        dataset: A map-style Dataset that draws no random numbers.
        transform: Applied on every read, so random augmentation goes here. A function or a
            torchvision v2 transform receives the whole sample. An albumentations transform
            receives the image, masks and boxes, and a torchvision v1 transform only the image.
        key: Your name for this version of the data. Change it when the data or its code changes.
        cache_dir: The cache folder. The default is `$STOKER_CACHE`, or the user's cache folder.
        num_workers: The number of processes that build the cache. By default it is chosen for
            torchvision's own Datasets, and is 0 for other classes.

    Returns:
        A Dataset of the same length, which also has the original's attributes, such as `classes`.

    Example:
        >>> photos = ImageFolder("photos/train", transforms.Resize(256))
        >>> dataset = stoker.cached(photos, transform=augment)
    """
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, IterableDataset) or not len(dataset):
        raise UserError(
            f"A {type(dataset).__name__} cannot be cached, as it has no numbered samples. Give a "
            "Dataset with __len__ and __getitem__ that is not empty."
        )
    name, count, packer = type(dataset).__name__, len(dataset), Packer()
    # This process reads only a copy, so workers that are forked later inherit no open file.
    reader = _Reader(private_copy(dataset), packer)
    rows = sorted({*np.linspace(0, count - 1, SPOT_CHECKS).round().astype(int).tolist()})
    started = time.perf_counter()
    fresh = reader.spot_check(rows)
    is_long = (time.perf_counter() - started) / 2 * count / len(rows) > _WORTH_WORKERS_S
    applied = for_whole_samples(transform, map(packer.unpack, fresh))
    if num_workers is None:
        num_workers = AUTO if all(map(is_torchvisions, innermost(dataset))) else 0

    def every_sample() -> Iterator[np.ndarray]:
        options: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "seed": 0}
        if num_workers is not AUTO or is_long:
            options |= {"num_workers": num_workers, "preset": "auto"}
        source = _Reader(dataset, packer) if num_workers else reader
        loader = DataLoader[np.ndarray](source, _BUILD_BATCH, collate_fn=list, **options)
        with loader, progress_bar(f"caching {name}", count) as bar:
            for samples in loader:
                yield from samples
                bar.update(len(samples))

    size = count * sum(map(len, fresh)) // len(fresh)
    cache = Cache("disk", cache_dir)
    # Two splits of one class and length differ in the samples of the spot check.
    place = outline(dataset), digest_of(*fresh)
    verified = verified_version(dataset)
    if (version := None if verified is None and key is None else (verified, key)) is None:
        tell("cache", f"{name} is cached for this run only. To keep the cache, give it a key.")
    else:
        until = "its files or transforms change" if verified else f"the key {key!r} changes"
        tell("cache", f"{name} is cached in {cache.folder} until {until}.")
    entry = cache.open(Key("samples", place, version), every_sample, size)
    # The spot check read these samples in another order, and perhaps in another process.
    reader.refuse_if_different(rows, fresh, [entry[row] for row in rows])
    return CachedDataset(dataset, entry, packer, applied)


class _Reader(Dataset):
    """Reads samples as bytes, and refuses a Dataset that draws random numbers for them."""

    def __init__(self, dataset: Any, packer: Packer) -> None:
        self.dataset, self.packer = dataset, packer

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[int]) -> list[np.ndarray]:
        samples, drawn = self._read(rows, seed=0)
        if drawn:
            # A Dataset that seeds a generator from the index leaves it in one state both times.
            again, drawn_again = self._read(rows, seed=1)
            self.refuse_if_different(rows, samples, again)
            if any(drawn_again.get(place, state) != state for place, state in drawn.items()):
                raise self._has_random_step("draws random numbers as it is read")
        return samples

    def spot_check(self, rows: list[int]) -> list[np.ndarray]:
        """Return these samples, after checking that a second reading gives the same."""
        samples = self.__getitems__(rows)
        transforms = albumentations_in(self.dataset)
        seed_transforms(transforms, 1)
        self.refuse_if_different(rows, samples, self._read(rows, seed=1)[0])
        # albumentations draws a number even for a step that always applies.
        if sometimes := [step for step in _steps_of(transforms) if 0 < step.p < 1]:
            raise self._has_random_step(f"applies {type(sometimes[0]).__name__} at random")
        return samples

    def refuse_if_different(
        self, rows: list[int], first: list[np.ndarray], second: list[np.ndarray]
    ) -> None:
        for row, one, other in zip(rows, first, second, strict=True):
            if not np.array_equal(one, other):
                raise self._has_random_step(f"gives two different answers for item {row}")

    def _read(self, rows: list[int], seed: int) -> tuple[list[np.ndarray], dict[int, bytes]]:
        """Return the samples, and the new state of each generator that reading them changed."""
        with seeded_globals(seed):
            before = self._generator_states()
            samples = [self._packed(row) for row in rows]
            states = enumerate(zip(before, self._generator_states(), strict=True))
        return samples, {place: after for place, (earlier, after) in states if after != earlier}

    def _packed(self, row: int) -> np.ndarray:
        try:
            return self.packer.pack(self.dataset[row])
        except Exception as error:
            error.add_note(f"This happened while caching item {row}")
            raise

    def _generator_states(self) -> list[bytes]:
        if not hasattr(self, "_generators"):
            kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
            self._generators = reachable_from(self.dataset, kinds)
        return [*global_states(), *map(_state_of, self._generators)]

    def _has_random_step(self, evidence: str) -> UserError:
        return UserError(
            f"{type(self.dataset).__name__} {evidence}, so it has random augmentation inside, "
            "which a cache would freeze. Take that out, and pass it as `transform`."
        )


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    # The operating system's generator has no state.
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _steps_of(transforms: list[Any]) -> Iterator[Any]:
    for transform in transforms:
        yield transform
        yield from _steps_of(getattr(transform, "transforms", []))
