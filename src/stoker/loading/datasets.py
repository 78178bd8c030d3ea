"""Make batches from a map-style Dataset and its `collate_fn`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker.loading.own_generators import albumentations_in, seed_transforms
from stoker.loading.stages import stage
from stoker.loading.worker import working_on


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
