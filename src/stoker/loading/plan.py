"""Plans and samplers: which samples each step of an epoch has, and with which seed."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from annotated_types import Ge, Gt, Le
from torch.utils.data import WeightedRandomSampler

from stoker.core.errors import UserError
from stoker.core.hashing import Purpose, seed_for
from stoker.samples.hold_out import rows_by_class

POOL_STEPS = 64  # Rows are sorted by length within this many steps, at most.

TORCH_LIMIT = 2**24  # The most samples that WeightedRandomSampler takes.


@runtime_checkable
class Sampler(Protocol):
    """Chooses an epoch's rows and their order."""

    def count(self, labels: np.ndarray) -> int:
        """How many rows every epoch has."""

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """One epoch's rows, as a new array."""


class Sequential:
    """Every row once, in the order of the split."""

    def count(self, labels: np.ndarray) -> int:
        return len(labels)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        return np.arange(len(labels))


class Shuffle(Sequential):
    """Every row once, in a new order each epoch."""

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(labels))


class Order(NamedTuple):
    """How a split is cut into batches."""

    sampler: Any  # A `Sampler`, or a `SamplerPlan` of a torch batch sampler.
    batch_size: int
    seed: int
    train: bool
    drop_last: bool = False
    bucket: bool = False  # Whether samples of similar lengths share a batch.


class Step(NamedTuple):
    """The rows of one batch, and the seed of its augmentation."""

    rows: np.ndarray
    seed: int
    # Whether the worker may also do the work that is otherwise left to the device.
    prepare: bool = False


# Turns one split's steps into batches. Its second argument is the base seed of the workers.
Run = Callable[[Iterator[Step], int | None], Generator[Any, None, None]]


Batches = Generator[tuple[int, Any], None, None]  # Each after its number of samples.


class Schedule(Protocol):
    """What a loader follows: a `Plan`, unless the data has no rows to plan."""

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def __len__(self) -> int: ...

    def steps(self, epoch: int) -> Iterator[Step]:
        """What the fetcher is asked for."""

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        """An epoch's batches from step `start`."""

    def in_order(self) -> "Schedule":
        """This evaluation schedule, with no sorting by length."""

    def close(self) -> None:
        """Let go of anything that it has open, as the workers are about to stop."""


@dataclass(frozen=True)
class Plan:
    """The steps of a split, for any epoch and for one rank."""

    labels: np.ndarray
    sampler: Sampler
    batch_size: int
    seed: int
    train: bool  # An evaluation plan is the same in every epoch and drops nothing.
    drop_last: bool = False
    lengths: np.ndarray | None = None  # If given, rows of like length share a batch.
    rank: int = 0  # The epoch is drawn once, and the ranks share out the rows of each step.
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.batch_sizes())

    def batch_sizes(self) -> list[int]:
        whole, tail = self._step_sizes()
        return [self.batch_size] * whole + shares_of(tail, self.rank, self.ranks)

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        epoch = epoch if self.train else 0
        rng = np.random.default_rng(seed_for(Purpose.ORDER, self.seed, epoch))
        order = self.sampler.order(self.labels, epoch, rng)
        (whole, tail), width = self._step_sizes(), self.batch_size * self.ranks
        if self.lengths is not None:
            sort_into_buckets(order, self.lengths, whole, width, rng)
        edges = np.cumsum([0, *[width] * whole, *tail]).tolist()
        seeds = seed_for(Purpose.BATCH, self.seed, epoch)
        mine = seeds.generate_state(len(edges) * self.ranks, np.uint64)[self.rank :: self.ranks]
        for step in range(start, len(self)):
            rows = order[edges[step] + self.rank : edges[step + 1] : self.ranks]
            yield Step(rows, int(mine[step]))

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        with closing(run(self.steps(epoch, start), None)) as batches:
            yield from zip(self.batch_sizes()[start:], batches, strict=True)

    def in_order(self) -> "Plan":
        return replace(self, lengths=None, sampler=self.sampler if self.train else Sequential())

    def close(self) -> None:
        pass

    def _step_sizes(self) -> tuple[int, list[int]]:
        count = self.sampler.count(self.labels)
        return step_sizes(count, self.batch_size, self.ranks, self.train, self.drop_last)


def step_sizes(
    count: int, batch_size: int, ranks: int, train: bool, drop_last: bool
) -> tuple[int, list[int]]:
    """The number of whole steps, and the rows of each later one, over all ranks together."""
    width = batch_size * ranks
    whole, left_over = divmod(count, width)
    if not left_over or (train and drop_last and whole):
        return whole, []
    if not train or not whole or left_over >= 2 * ranks:
        return whole, [left_over]
    # Batch norm cannot train on one sample, so the last two steps share their rows.
    both = width + left_over
    return whole - 1, [both - both // 2, both // 2] if both >= 4 * ranks else [both]


def shares_of(steps: list[int], rank: int, ranks: int) -> list[int]:
    """One rank's batch sizes in these steps. In evaluation it may have no part in the last."""
    return [len(range(rank, rows, ranks)) for rows in steps if rows > rank]


def sort_into_buckets(
    order: np.ndarray, lengths: np.ndarray, steps: int, width: int, rng: np.random.Generator
) -> None:
    """Reorder the first `steps` batches in place, so that each has samples of similar lengths."""
    pool = pool_steps(steps) * width
    for at in range(0, steps * width, pool):
        rows = order[at : min(at + pool, steps * width)]
        rows[:] = rows[bucketed(lengths[rows], width, rng)]


def pool_steps(steps: int) -> int:
    """Even a short epoch has several pools, or sorting would give it the same batches each time."""
    return min(max(steps // 4, 1), POOL_STEPS)


def bucketed(lengths: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """An order for whole batches of rows: each batch of like length, and the batches shuffled."""
    return rng.permutation(np.argsort(lengths, kind="stable").reshape(-1, batch_size)).ravel()


@dataclass
class Weighted:
    """A sample's weight is its class's size to the minus `power`: at 1, classes are equal."""

    power: Annotated[float, Gt(0), Le(1)] = 1.0
    num_samples: Annotated[int, Ge(1)] | None = None  # In an epoch. None is the split's size.
    replacement: bool = True

    def count(self, labels: np.ndarray) -> int:
        count = self.num_samples or len(labels)
        if not self.replacement and count >= len(labels):
            raise UserError(
                f"With sampler.replacement=false, an epoch of {count:,} cannot favour any of the "
                f"{len(labels):,} samples. Set sampler.num_samples well below that."
            )
        return count

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """The weight of one sample of each class, given the sizes of the classes."""
        return np.maximum(sizes, 1) ** -float(self.power)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        count, sizes = self.count(labels), np.bincount(labels)
        weights = self.weights(sizes)
        if len(labels) <= TORCH_LIMIT:
            generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
            per_sample = torch.from_numpy(weights[labels])
            sampler = WeightedRandomSampler(per_sample, count, self.replacement, generator)  # type: ignore[arg-type]
            rows = np.fromiter(sampler, np.int64, count)
        elif self.replacement:  # A class, and then a sample of it.
            drawn = rng.choice(len(sizes), count, p=sizes * weights / (sizes @ weights))
            starts = sizes.cumsum() - sizes
            rows = np.argsort(labels, kind="stable")[starts[drawn] + rng.integers(sizes[drawn])]
        else:  # The first of these exponential clocks to ring are a weighted draw.
            rows = np.argpartition(rng.exponential(1 / weights[labels]), count)[:count]
        # Without replacement, the rare classes would run out early in the epoch.
        return rows if self.replacement else rng.permutation(rows)


@dataclass
class Deferred(Weighted):
    """Shuffles at first, and balances in the last `share` of the epochs, at least one of them."""

    share: Annotated[float, Gt(0), Le(1)] = 0.3
    epochs: int | None = None  # A run corrects this if trainer.max_steps ends it sooner.

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        if epoch >= math.floor((self.epochs or 1) * (1 - self.share) + 1e-9):
            return super().order(labels, epoch, rng)
        return np.resize(rng.permutation(len(labels)), self.count(labels))


def long_tail(labels: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """The rows to keep so that class sizes fall exponentially, by `ratio` from first to last."""
    rng = np.random.default_rng(seed_for(Purpose.LONG_TAIL, seed))
    classes = sorted(filter(len, rows_by_class(labels)), key=len, reverse=True)
    sizes = len(classes[0]) * ratio ** -np.linspace(0, 1, len(classes))
    kept = [
        rng.permutation(rows)[: max(1, int(size + 1e-6))]
        for rows, size in zip(classes, sizes, strict=True)
    ]
    return np.sort(np.concatenate(kept))
