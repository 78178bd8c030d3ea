"""Make a batch from the fields of `Samples`, on the host or from values that a device holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import torch

from stoker.core.errors import UserError
from stoker.samples.batch import Batch, tensor_bytes
from stoker.samples.field import Field, FixedField, ImageField, StoredValues, Views

_CHUNK = 256

_UNUSED_RNG = np.random.default_rng(0)  # To seed one takes as long as a whole batch of texts.


class Fetcher(Protocol):
    """Turns rows and a seed into a batch."""

    @property
    def suits_threads(self) -> bool:
        """False if it draws from global random generators or is mostly Python code."""

    def __call__(self, rows: np.ndarray, seed: int) -> Any: ...


class HeldCrops(Protocol):
    """A field on the device whose batches follow from four whole numbers for each sample."""

    nbytes: int

    def upload(self, device: torch.device) -> None: ...

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray: ...

    def batch(self, rows: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor: ...


@runtime_checkable
class HoldsCrops(Protocol):
    """A field that can be held so, unless `why_not_held` names a cause."""

    def why_not_held(self) -> str | None: ...

    def held(self) -> HeldCrops: ...


@dataclass
class HeldRows:
    """A split on the device. A batch has the rows of `tensors` as they are."""

    tensors: dict[str, torch.Tensor]
    crops: dict[str, HeldCrops]

    def draw(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Whole numbers that say how to make each sample of a step. The first is its row."""
        return np.column_stack([rows, *(crops.draw(rows, seed) for crops in self.crops.values())])

    def batch(self, drawn: torch.Tensor) -> Batch:
        """This runs on the device, and must not wait for it."""
        rows, batch = drawn[:, 0], Batch()
        for number, (name, crops) in enumerate(self.crops.items()):
            batch[name] = crops.batch(rows, drawn[:, 1 + 4 * number : 5 + 4 * number])
        batch.update({name: tensor[rows] for name, tensor in self.tensors.items()})
        return batch


@runtime_checkable
class Holdable(Protocol):
    """What a fetcher needs for this engine. `why_not_held` names the cause and the fix."""

    def why_not_held(self) -> str | None: ...

    def held_bytes(self) -> int: ...

    def hold(self, device: torch.device) -> HeldRows: ...


def uploaded(
    fetch: Callable[[np.ndarray], Mapping[str, torch.Tensor]], count: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """Every row of a split, a few at a time, so that the host never holds them all."""
    tensors: dict[str, torch.Tensor] = {}
    for start in range(0, count, _CHUNK):
        for name, part in fetch(np.arange(start, min(start + _CHUNK, count))).items():
            if name not in tensors:
                tensors[name] = torch.empty(count, *part.shape[1:], dtype=part.dtype, device=device)
            tensors[name][start : start + len(part)] = part
    return tensors


@dataclass(frozen=True)
class SampleFetcher:
    """Turns rows and a seed into a dict of the fields' batches, and `index`, which is the rows."""

    fields: Mapping[str, Field]

    @cached_property
    def suits_threads(self) -> bool:
        return all(field.suits_threads for field in self.fields.values())

    @cached_property
    def _followers(self) -> dict[str, list[str]]:
        """Under the name of the first field of images, those of the fields that lie on it."""
        names = [name for name, field in self.fields.items() if field.follows_image]
        images = [
            name for name, field in self.fields.items() if names and isinstance(field, ImageField)
        ]
        return dict.fromkeys(images[:1], names)

    def __call__(self, rows: np.ndarray, seed: int, prepare: bool = False) -> Batch:
        batch: Any = Batch()
        batch.is_prepared = prepare
        for name, field in self.fields.items():
            if field.follows_image and self._followers:
                continue
            rng = np.random.default_rng(seed) if field.draws else _UNUSED_RNG
            values = StoredValues(field, field.source_rows(rows), seed, prepare)
            if names := self._followers.get(name):
                others = [self.fields[other] for other in names]
                followers = [StoredValues(f, f.source_rows(rows), seed) for f in others]
                together = cast(ImageField, field).batch_with(values, followers)
                batch.update(zip([name, *names], together, strict=True))
                continue
            made = field.batch(values, rng)
            if name in batch:
                raise _unusable(name, field, {name: made})
            if isinstance(made, torch.Tensor | Views):
                batch[name] = made
            elif isinstance(made, dict) and batch.keys().isdisjoint(made):
                batch.update(made)
            else:
                raise _unusable(name, field, made)
        batch["index"], batch.seed = torch.from_numpy(rows.astype(np.int64)), seed
        return batch

    def why_not_held(self) -> str | None:
        for field in self.fields.values():
            if isinstance(field, HoldsCrops):
                if cause := field.why_not_held():
                    return cause
            elif not isinstance(field, FixedField):
                return "only images and arrays can be held there."
        return None

    def held_bytes(self) -> int:
        fixed, crops = self._held_parts()
        count = len(next(iter(self.fields.values())))
        return count * tensor_bytes(fixed(np.arange(1), 0)) + sum(c.nbytes for c in crops.values())

    def hold(self, device: torch.device) -> HeldRows:
        fixed, crops = self._held_parts()
        count = len(next(iter(self.fields.values())))
        for held in crops.values():
            held.upload(device)
        return HeldRows(uploaded(lambda rows: fixed(rows, 0), count, device), crops)

    def _held_parts(self) -> tuple["SampleFetcher", dict[str, HeldCrops]]:
        crops = {name: f.held() for name, f in self.fields.items() if isinstance(f, HoldsCrops)}
        return SampleFetcher({n: f for n, f in self.fields.items() if n not in crops}), crops


def _unusable(name: str, field: Field, made: object) -> UserError:
    if isinstance(made, dict):
        return UserError(
            f"`{name}` gives {', '.join(made)}, and another field has such an entry too. Rename "
            "one. For two texts a sample, give one Text field `pairs`."
        )
    return UserError(
        f"{type(field).__name__}.batch gives a {type(made).__name__}. Return a tensor, as "
        "torch.from_numpy makes, or a dict of tensors."
    )
