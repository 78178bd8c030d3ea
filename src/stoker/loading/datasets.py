"""PyTorch's own Datasets, samplers and collate functions, as fetchers and plans."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker.console import log
from stoker.errors import UserError
from stoker.loading.own_generators import albumentations_in, seed_transforms
from stoker.loading.plan import Batches, Run, Step
from stoker.loading.stages import stage
from stoker.loading.worker import seeded_globals, working_on
from stoker.seeds import Purpose, seed_for


@dataclass
class DatasetFetcher:
    """Makes batches of a map-style Dataset. Sample `i` of a split is item `items[i]`.

    With no `items`, a step holds a sampler's keys: a list of keys, or a single key if `is_batched`
    is False.
    """

    dataset: Any
    items: np.ndarray | None
    collate: Callable[[Any], Any]
    is_batched: bool = True

    def __post_init__(self) -> None:
        self._has_run = False
        # The ids of the transforms whose seeds a worker_init_fn has set.
        self._reseeded: set[int] = set()

    @cached_property
    def suits_threads(self) -> bool:
        says_so = getattr(self.dataset, "suits_threads", False)
        return self._is_tensors or (says_so and not self._transforms)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker finds the transforms of its own copy.
        return type(self), (self.dataset, self.items, self.collate, self.is_batched)

    def transform_generators(self) -> dict[int, Any]:
        """Return the generator of each albumentations transform, under the transform's id."""
        return {id(transform): transform.random_generator for transform in self._transforms}

    def leave_reseeded_transforms(self, earlier: dict[int, Any]) -> None:
        """Stop seeding the transforms whose generators are no longer the `earlier` ones."""
        now = self.transform_generators()
        self._reseeded = {key for key, generator in earlier.items() if now[key] is not generator}

    @cached_property
    def _transforms(self) -> list[Any]:
        return albumentations_in([self.dataset, self.collate])

    @cached_property
    def _is_tensors(self) -> bool:
        """True if a batch is simply some rows of each tensor of a `TensorDataset`."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or self.collate is not default_collate:
            return False
        return self.is_batched and all(
            type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
            for tensor in dataset.tensors
        )

    def __call__(self, rows: Any, seed: int) -> Any:
        items = rows if self.items is None else self.items[rows].tolist()
        if self._is_tensors and all(type(item) is int for item in items):
            return self._gathered(items)
        batch = self._read(items, seed)
        if not self._has_run:
            # A Dataset may create its transforms on first use. The batch is then made again.
            self._has_run, known = True, {*map(id, self._transforms)}
            vars(self).pop("_transforms", None)
            if {*map(id, self._transforms)} - known:
                batch = self._read(items, seed)
        return batch

    def _gathered(self, items: list[Any]) -> list[torch.Tensor]:
        dataset: Any = self.dataset
        while type(dataset) is Subset:
            items = [int(dataset.indices[item]) for item in items]
            dataset = dataset.dataset
        with stage("read"):
            index = torch.from_numpy(np.array(items))
            return [tensor[index].contiguous() for tensor in dataset.tensors]

    def _read(self, items: Any, seed: int) -> Any:
        name = type(self.dataset).__name__
        seed_transforms([each for each in self._transforms if id(each) not in self._reseeded], seed)
        with stage("read"):
            if not self.is_batched:
                working_on(f"item {items} of {name}")
                samples = self.dataset[items]
            elif getattr(self.dataset, "__getitems__", None):
                working_on(f"items {items} of {name}")
                samples = self.dataset.__getitems__(items)
            else:
                samples = []
                for item in items:
                    working_on(f"item {item} of {name}")
                    samples.append(self.dataset[item])
        with stage("collate"):
            working_on(f"the batch of items {items} of {name}")
            return self.collate(samples)


@dataclass(frozen=True)
class TorchSampler:
    """A PyTorch sampler as a plan's sampler."""

    sampler: Any

    def count(self, labels: np.ndarray) -> int:
        return len(self.sampler)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        rows = _as_rows(draw(self.sampler, epoch, rng), len(labels), "sampler")
        if len(rows) != len(self.sampler):
            raise UserError(
                f"data.sampler gave {len(rows):,} indices, but its len() is {len(self.sampler):,}. "
                "Make the two agree."
            )
        return rows


@dataclass(frozen=True)
class TorchBatchSampler:
    """A PyTorch batch sampler, where a sampler is expected."""

    sampler: Any


@dataclass(frozen=True)
class BatchSamplerPlan:
    """A PyTorch batch sampler in place of a plan. Ranks take its batches in turn."""

    sampler: Any
    rows: int
    seed: int
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.sampler) // self.ranks

    def steps(self, epoch: int) -> Iterator[Step]:
        rng = np.random.default_rng(seed_for(Purpose.ORDER, self.seed, epoch))
        drawn = draw(self.sampler, epoch, rng)
        if len(drawn) != len(self.sampler):
            log.warning(
                f"data.batch_sampler gave {len(drawn):,} batches, but its len() is "
                f"{len(self.sampler):,}. An epoch ends at the smaller number."
            )
        seeds = seed_for(Purpose.BATCH, self.seed, epoch).generate_state(len(drawn), np.uint64)
        for at in range(self.rank, len(drawn) - len(drawn) % self.ranks, self.ranks):
            yield Step(_as_rows(drawn[at], self.rows, "batch_sampler"), int(seeds[at]))

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        steps = list(self.steps(epoch))[start:]
        with closing(run(iter(steps))) as batches:
            yield from zip((len(step.rows) for step in steps), batches, strict=True)

    def in_order(self) -> "BatchSamplerPlan":
        return self

    def close(self) -> None:
        pass


def draw(sampler: Any, epoch: int, rng: np.random.Generator) -> list[Any]:
    """An epoch of a torch sampler, which repeats if that uses only `set_epoch` and global state."""
    for part in (sampler, getattr(sampler, "sampler", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]
    with seeded_globals(int(rng.integers(2**63))):
        return list(sampler)


def _as_rows(indices: Any, count: int, key: str) -> np.ndarray:
    rows = np.asarray(indices)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not 0 <= rows.min() <= rows.max() < count:
        raise UserError(
            f"data.{key} gave {str(indices[:5])[:200]} and so on. It must give whole numbers from "
            f"0 to {count - 1}, which are places in the training split."
        )
    return rows.astype(np.int64)
