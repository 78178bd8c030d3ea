"""Adapters between torch's samplers and Stoker's plans, in both directions."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.hashing import Purpose, seed_for
from stoker.loading.plan import Batches, Run, Schedule, Step, sort_into_buckets
from stoker.loading.worker import seeded_globals


class KnowsEpoch:
    """A sampler that passes on to its DataLoader the epoch that Lightning has set."""

    epoch: Any = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.next_epoch = epoch


class InOrder(KnowsEpoch, SequentialSampler):
    """The default sampler without `shuffle`."""


class Shuffled(KnowsEpoch, RandomSampler):
    """The default sampler with `shuffle`.

    Without a seed, it yields the same order as torch. With a seed, it yields the order of a run
    with that seed, even inside the ordinary DataLoader that Accelerate builds around this sampler.
    """

    next_epoch = 0
    # If these are set, samples of similar lengths share a batch.
    lengths: np.ndarray | None = None
    batch_size = 1

    def __init__(self, dataset: Any, generator: torch.Generator | None, seed: int | None) -> None:
        super().__init__(dataset, generator=generator)
        self.seed = None if generator else seed

    def __iter__(self) -> Iterator[int]:
        if self.seed is None and self.lengths is None:
            return super().__iter__()
        if self.seed is None:
            order = np.fromiter(super().__iter__(), np.int64)
            rng = np.random.default_rng(order[:8])
        else:
            rng = order_generator(self.seed, self.next_epoch)
            order, self.next_epoch = rng.permutation(len(self)), self.next_epoch + 1
        if self.lengths is not None:
            whole = len(order) // self.batch_size
            sort_into_buckets(order, self.lengths, whole, self.batch_size, rng)
        return iter(order.tolist())


class PlanSampler(KnowsEpoch, DistributedSampler):
    """Carries a plan into a `stoker.DataLoader`, which then takes its rank's shard of each step.

    It subclasses `DistributedSampler` so that Lightning does not add another one. In any other
    DataLoader, it yields all the indices of an epoch.
    """

    next_epoch = 0

    def __init__(self, plan: Schedule) -> None:
        self.plan = plan

    def __len__(self) -> int:
        return sum(len(step.rows) for step in self._whole_epoch())

    def __iter__(self) -> Iterator[int]:
        rows = [row for step in self._whole_epoch() for row in step.rows.tolist()]
        self.next_epoch += 1
        return iter(rows)

    def _whole_epoch(self) -> Iterator[Step]:
        plan: Any = self.plan
        return replace(plan, rank=0, ranks=1).steps(self.next_epoch)


@dataclass(frozen=True)
class SamplerPlan:
    """Adapts a torch batch sampler to the `Schedule` interface. Ranks take its batches in turn.

    Without a seed, it uses torch's generator exactly as torch's DataLoader does.
    """

    batch_sampler: Any
    seed: int | None
    generator: torch.Generator | None = None
    # Converts one batch of the sampler to the indices that the fetcher takes.
    as_rows: Callable[[Any], Any] | None = None
    # Whether to call the sampler's `set_epoch`. Under torch's DataLoader, that is the user's job.
    sets_epoch: bool = False
    # The DistributedSampler whose repeated sample is to be left out.
    padded_by: DistributedSampler | None = None
    # With persistent workers, torch samples a base seed only in the first epoch.
    draws_seed_once: bool = False
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return len(self.batch_sampler) // self.ranks

    def steps(self, epoch: int) -> Iterator[Step]:
        return self._begin(epoch, 0)[0]

    def batches(self, run: Run, epoch: int, start: int) -> Batches:
        steps, worker_seed = self._begin(epoch, start)
        sizes: deque[int] = deque()

        def measured() -> Iterator[Step]:
            for step in steps:
                sizes.append(len(step.rows) if isinstance(step.rows, list | np.ndarray) else 1)
                yield step

        with closing(run(measured(), worker_seed)) as batches:
            for batch in batches:
                yield sizes.popleft(), batch

    def in_order(self) -> "SamplerPlan":
        return self

    def close(self) -> None:
        pass

    def _begin(self, epoch: int, start: int) -> tuple[Iterator[Step], int]:
        """Return an epoch's steps from `start`, and the base seed of its workers."""
        rank = torch.distributed.get_rank() if is_distributed() else 0
        if self.seed is not None:
            base, drawing = self.seed, seeded_globals(order_seed(self.seed, epoch))
            worker_seed = int(seed_for(Purpose.WORKER, base, epoch, rank).generate_state(1)[0])
        else:
            base = worker_seed = self._torchs_base_seed(epoch)
            drawing = nullcontext()  # type: ignore[assignment]
        with drawing:
            # Lightning's sampler for predictions starts again whenever `iter` is called on it.
            rest = (key for key in self._keys(epoch))
            # Most samplers shuffle the whole epoch when they yield their first index.
            first = [*islice(rest, start, start + 1)]
        keys: Iterator[Any] = chain(first, rest)
        seeds = np.random.default_rng(seed_for(Purpose.BATCH, base, epoch, rank))
        blocks = (seeds.integers(2**63, size=256).tolist() for _ in count())
        rows = keys if self.as_rows is None else map(self.as_rows, keys)
        return map(Step, rows, islice(chain.from_iterable(blocks), start, None)), worker_seed

    def _torchs_base_seed(self, epoch: int) -> int:
        if self.draws_seed_once and epoch:
            return int(np.sum(torch.get_rng_state().numpy().view(np.uint32), dtype=np.int64))
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def _keys(self, epoch: int) -> Iterable[Any]:
        if self.padded_by:
            return _without_padding(self.batch_sampler, self.padded_by)
        if not self.sets_epoch:
            return self.batch_sampler
        drawn = _epoch_of(self.batch_sampler, epoch)
        if len(drawn) != len(self.batch_sampler):
            log.warning(
                f"data.batch_sampler gave {len(drawn):,} batches, but its len() is "
                f"{len(self.batch_sampler):,}. An epoch ends at the smaller number."
            )
        return drawn[self.rank : len(drawn) - len(drawn) % self.ranks : self.ranks]


@dataclass(frozen=True)
class TorchSampler:
    """Adapts a torch sampler of single indices to Stoker's `Sampler` interface."""

    sampler: Any

    def count(self, labels: np.ndarray) -> int:
        return len(self.sampler)

    def order(self, labels: np.ndarray, epoch: int, rng: np.random.Generator) -> np.ndarray:
        with seeded_globals(int(rng.integers(2**63))):
            rows = checked_rows("sampler", len(labels), _epoch_of(self.sampler, epoch))
        if len(rows) != len(self.sampler):
            raise UserError(
                f"data.sampler gave {len(rows):,} indices, but its len() is {len(self.sampler):,}. "
                "Make the two agree."
            )
        return rows


def checked_rows(key: str, count: int, indices: Any) -> np.ndarray:
    """Return a sampler's indices as an array. Raise an error if any index is out of range."""
    rows = np.asarray(indices)
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or not 0 <= rows.min() <= rows.max() < count:
        raise UserError(
            f"data.{key} gave {str(indices[:5])[:200]} and so on. It must give whole numbers from "
            f"0 to {count - 1}, which are indices into the training split."
        )
    return rows.astype(np.int64)


def order_generator(seed: int, epoch: int) -> np.random.Generator:
    """Return the generator that shuffles an epoch."""
    return np.random.default_rng(seed_for(Purpose.ORDER, seed, epoch))


def order_seed(seed: int, epoch: int) -> int:
    """Return the seed for the global generators while a torch sampler shuffles an epoch."""
    return int(order_generator(seed, epoch).integers(2**63))


def generator_states(generator: torch.Generator | None) -> dict[str, Any]:
    """Return the state of every generator that a sampler may use, loadable with `weights_only`."""
    kind, words, *position = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "generator": generator.get_state() if generator else None,
        "numpy": (kind, torch.from_numpy(words.astype(np.int64)), *position),  # type: ignore[attr-defined]
        "python": random.getstate(),
    }


@contextmanager
def global_generators_at(states: dict[str, Any]) -> Iterator[None]:
    """Set the global generators to stored `generator_states`, and restore them afterwards."""
    with seeded_globals(0):
        kind, words, *position = states["numpy"]
        np.random.set_state((kind, words.cpu().numpy().astype(np.uint32), *position))
        version, state, gauss = states["python"]
        random.setstate((version, tuple(state), gauss))
        torch.set_rng_state(states["torch"].cpu())
        yield


def is_distributed() -> bool:
    """Return True once `torch.distributed` has been initialised."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _epoch_of(sampler: Any, epoch: int) -> list[Any]:
    for part in (sampler, getattr(sampler, "sampler", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]
    return list(sampler)


def _without_padding(batches: Iterable[list[int]], sampler: DistributedSampler) -> list[list[int]]:
    """Drop the sample that a `DistributedSampler` repeats to make the shards equal.

    Where possible, the ranks keep equal numbers of batches, because a step may wait for the other
    ranks.
    """
    listed = [list(rows) for rows in batches]
    last_place = (len(sampler) - 1) * sampler.num_replicas + sampler.rank
    is_padded = last_place >= len(sampler.dataset) and sum(map(len, listed)) == len(sampler) > 1  # type: ignore[arg-type]
    if is_padded and len(listed[-1]) > 1:
        listed[-1].pop()
    elif is_padded and len(listed[-2]) > 1:
        listed[-1] = [listed[-2].pop()]
    # In training, every rank has to take the step.
    elif is_padded and not torch.is_grad_enabled():
        listed.pop()
    return listed
