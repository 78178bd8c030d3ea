"""Plans and samplers, which decide the sample indices and the seed of each step of an epoch."""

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

# Samples are sorted by length within pools of at most this many steps.
POOL_STEPS = 64

TORCH_LIMIT = 2**24  # The most samples that WeightedRandomSampler takes.


@runtime_checkable
class Sampler(Protocol):
    """The interface of a sampler, which chooses the sample indices of an epoch and their order.

    Example:
        >>> class Reversed:
        ...     def count(self, labels):
        ...         return len(labels)
        ...
        ...     def order(self, labels, epoch, rng):
        ...         return np.arange(len(labels))[::-1]
    """

    def count(self, labels: np.ndarray) -> int:
        """Return the number of samples in an epoch, which must be the same in every epoch.

        Args:
            labels: The class index of each sample of the split.
        """

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """Return the sample indices of one epoch, as a new array of `count(labels)` integers.

        Args:
            labels: The class index of each sample of the split.
            epoch: The epoch, counted from 0.
            rng: A generator that is seeded from the run's seed and the epoch.
        """


class Sequential:
    """A sampler that returns every sample once, in the order of the split."""

    def count(self, labels: np.ndarray) -> int:
        return len(labels)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        return np.arange(len(labels))


class Shuffle(Sequential):
    """A sampler that returns every sample once, in a new random order each epoch."""

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        return rng.permutation(len(labels))


class Order(NamedTuple):
    """The settings that decide how a split is divided into batches."""

    sampler: Any  # A `Sampler`, or a `SamplerPlan` of a torch batch sampler.
    batch_size: int
    seed: int
    train: bool
    drop_last: bool = False
    bucket: bool = False  # Whether samples of similar lengths share a batch.


class Step(NamedTuple):
    """The sample indices of one batch, and the seed of its augmentation."""

    rows: np.ndarray
    seed: int
    # Whether the worker may also do the work that is otherwise left to the device.
    prepare: bool = False


# A function that turns steps into batches. Its second argument is the workers' base seed.
Run = Callable[[Iterator[Step], int | None], Generator[Any, None, None]]


# Yields pairs of a batch's number of samples and the batch.
Batches = Generator[tuple[int, Any], None, None]


class Schedule(Protocol):
    """The interface through which a loader gets its steps.

    `Plan` is the usual implementation. A stream has no indices, so it brings another.
    """

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    def __len__(self) -> int: ...

    def steps(self, epoch: int) -> Iterator[Step]:
        """Yield the steps of an epoch, which are the arguments of the fetcher."""

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        """Yield the batches of an epoch, beginning with step `start`."""

    def in_order(self) -> "Schedule":
        """Return a copy of this evaluation schedule that does not sort samples by length."""

    def close(self) -> None:
        """Close any open files. The loader calls this just before it stops the workers."""


@dataclass(frozen=True)
class Plan:
    """The steps of a split, for any epoch and for one rank."""

    labels: np.ndarray
    sampler: Sampler
    batch_size: int
    seed: int
    train: bool  # An evaluation plan is the same in every epoch and drops nothing.
    drop_last: bool = False
    # If set, samples of similar lengths share a batch.
    lengths: np.ndarray | None = None
    # Every rank computes the same order, and then takes its shard of each step.
    rank: int = 0
    ranks: int = 1
    # If True, samples are sorted by length over the whole epoch, and not within pools of steps.
    sorts_whole_epoch: bool = False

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
        if self.lengths is not None and self.sorts_whole_epoch:
            rows = order[: whole * width]
            rows[:] = rows[bucketed(self.lengths[rows], width, rng)]
        elif self.lengths is not None:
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
    """Return the number of full steps, and the size of each remaining step, over all ranks."""
    width = batch_size * ranks
    whole, left_over = divmod(count, width)
    if not left_over or (train and drop_last and whole):
        return whole, []
    if not train or not whole or left_over >= 2 * ranks:
        return whole, [left_over]
    # Batch norm cannot train on one sample, so the last two steps are evened out or merged.
    both = width + left_over
    return whole - 1, [both - both // 2, both // 2] if both >= 4 * ranks else [both]


def shares_of(steps: list[int], rank: int, ranks: int) -> list[int]:
    """Return one rank's batch sizes in these steps.

    In evaluation, the last step may have no sample for this rank, and is then left out.
    """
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
    """Return the number of steps in a pool of samples that are sorted by length.

    Even a short epoch has several pools, or sorting would give the same batches in every epoch.
    """
    return min(max(steps // 4, 1), POOL_STEPS)


def bucketed(lengths: np.ndarray, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return an order in which each batch has similar lengths, and the batches are shuffled."""
    return rng.permutation(np.argsort(lengths, kind="stable").reshape(-1, batch_size)).ravel()


@dataclass
class Weighted:
    """A sampler that oversamples rare classes. Each sample has the weight `class_size ** -power`.

    Args:
        power: With 1, all classes are sampled equally often. A lower value balances them less.
        num_samples: The number of samples in an epoch. None means the size of the split.
        replacement: If True, a sample can appear more than once in an epoch. If False,
            `num_samples` must be smaller than the split.

    Example:
        >>> batches = stoker.loader(dataset, 64, sampler=Weighted(power=0.5))
    """

    power: Annotated[float, Gt(0), Le(1)] = 1.0
    num_samples: Annotated[int, Ge(1)] | None = None
    replacement: bool = True

    def count(self, labels: np.ndarray) -> int:
        count = self.num_samples or len(labels)
        if not self.replacement and count >= len(labels):
            raise UserError(
                f"With sampler.replacement=false, an epoch of {count:,} samples cannot favour any "
                f"of the {len(labels):,} training samples. Set sampler.num_samples well below "
                f"{len(labels):,}."
            )
        return count

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """Return the weight of one sample of each class, given the sizes of the classes."""
        return np.maximum(sizes, 1) ** -float(self.power)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        count, sizes = self.count(labels), np.bincount(labels)
        weights = self.weights(sizes)
        if len(labels) <= TORCH_LIMIT:
            generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
            per_sample = torch.from_numpy(weights[labels])
            sampler = WeightedRandomSampler(per_sample, count, self.replacement, generator)  # type: ignore[arg-type]
            rows = np.fromiter(sampler, np.int64, count)
        elif self.replacement:
            # Choose a class at random, and then a sample of that class.
            drawn = rng.choice(len(sizes), count, p=sizes * weights / (sizes @ weights))
            starts = sizes.cumsum() - sizes
            rows = np.argsort(labels, kind="stable")[starts[drawn] + rng.integers(sizes[drawn])]
        else:
            # The smallest of these exponential variates are a weighted sample without replacement.
            rows = np.argpartition(rng.exponential(1 / weights[labels]), count)[:count]
        # Without replacement, the rare classes would run out early in the epoch.
        return rows if self.replacement else rng.permutation(rows)


@dataclass
class Deferred(Weighted):
    """A sampler that shuffles in the early epochs, and balances classes as `Weighted` afterwards.

    Args:
        power: As for `Weighted`.
        num_samples: As for `Weighted`.
        replacement: As for `Weighted`.
        share: The fraction of the epochs that are balanced. The last epoch always is.
        epochs: The total number of epochs. A run lowers this if `trainer.max_steps` ends it sooner.

    Example:
        >>> batches = stoker.loader(dataset, 64, sampler=Deferred(share=0.2, epochs=50))
    """

    share: Annotated[float, Gt(0), Le(1)] = 0.3
    epochs: int | None = None

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        if epoch >= math.floor((self.epochs or 1) * (1 - self.share) + 1e-9):
            return super().order(labels, epoch, rng)
        return np.resize(rng.permutation(len(labels)), self.count(labels))


def long_tail(labels: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Choose a subset of a dataset in which the class sizes fall exponentially.

    Args:
        labels: The class index of each sample.
        ratio: The size of the largest class divided by the size of the smallest.
        seed: The seed that decides which samples are kept.

    Returns:
        The sorted indices of the samples to keep. Every class keeps at least one sample.

    Example:
        >>> subset = Subset(dataset, long_tail(np.array(dataset.targets), ratio=100, seed=0))
    """
    rng = np.random.default_rng(seed_for(Purpose.LONG_TAIL, seed))
    classes = sorted(filter(len, rows_by_class(labels)), key=len, reverse=True)
    sizes = len(classes[0]) * ratio ** -np.linspace(0, 1, len(classes))
    kept = [
        rng.permutation(rows)[: max(1, int(size + 1e-6))]
        for rows, size in zip(classes, sizes, strict=True)
    ]
    return np.sort(np.concatenate(kept))
