"""Samplers that draw rare classes more often, and the cut that makes classes rare."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from annotated_types import Ge, Gt, Le
from torch.utils.data import WeightedRandomSampler

from stoker.errors import UserError
from stoker.samples.splitter import rows_by_class
from stoker.seeds import Purpose, seed_for

TORCH_LIMIT = 2**24  # The most samples that WeightedRandomSampler takes.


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
