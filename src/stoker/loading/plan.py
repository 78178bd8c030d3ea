"""Which rows make up each step. A plan is a pure function of its fields and the epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np


class Purpose(IntEnum):
    """Each use of the run's seed has its own stream, so no two uses, epochs or runs overlap."""

    HOLD_OUT = 0
    ORDER = 1
    BATCH = 2


def seed_for(purpose: Purpose, seed: int, *position: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(purpose, *position))


class Sampler(Protocol):
    def count(self, labels: np.ndarray) -> int:
        """How many rows every epoch has."""

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        """One epoch's rows."""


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


class Step(NamedTuple):
    rows: np.ndarray
    seed: int


@dataclass(frozen=True)
class Plan:
    labels: np.ndarray
    sampler: Sampler
    batch_size: int
    seed: int
    train: bool  # An evaluation plan is the same in every epoch and drops nothing.
    drop_last: bool = False

    def __len__(self) -> int:
        return len(self._edges()) - 1

    def batch_sizes(self) -> list[int]:
        return np.diff(self._edges()).tolist()

    def steps(self, epoch: int, start: int = 0) -> Iterator[Step]:
        epoch = epoch if self.train else 0
        rng = np.random.default_rng(seed_for(Purpose.ORDER, self.seed, epoch))
        order = self.sampler.order(self.labels, epoch, rng)
        edges = self._edges()
        seeds = seed_for(Purpose.BATCH, self.seed, epoch).generate_state(len(edges), np.uint64)
        for step in range(start, len(edges) - 1):
            yield Step(order[edges[step] : edges[step + 1]], int(seeds[step]))

    def _edges(self) -> list[int]:
        """Where each batch starts in the epoch's order, then where the last one ends."""
        count = self.sampler.count(self.labels)
        edges = [*range(0, count, self.batch_size), count]
        left_over = count % self.batch_size
        if not self.train or count < self.batch_size or not left_over:
            return edges
        if self.drop_last:
            return edges[:-1]
        # Batch norm cannot train on one sample, so the last two batches share their rows.
        if left_over == 1 and self.batch_size > 2:
            edges[-2] = (edges[-3] + count + 1) // 2
        elif left_over == 1:
            del edges[-2]
        return edges


def hold_out(labels: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split rows into (kept, held out), class by class. Every class keeps at least one row."""
    rng = np.random.default_rng(seed_for(Purpose.HOLD_OUT, seed))
    held = np.zeros(len(labels), bool)
    by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
    for rows in by_class:
        if share > 0 and len(rows) > 1:
            count = min(max(round(len(rows) * share), 1), len(rows) - 1)
            held[rng.choice(rows, count, replace=False)] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
