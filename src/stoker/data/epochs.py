"""The steps of each epoch, as a torch sampler draws them, and a state to draw them again from."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from stoker.loading.plan import Step, bucketed, pool_steps
from stoker.loading.worker import seeded_globals
from stoker.seeds import Purpose, seed_for


class _KnowsEpoch:
    """Lightning tells a sampler each epoch's number, which shows if a loaded state still holds."""

    epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Shuffled(_KnowsEpoch, RandomSampler):
    """The default sampler with `shuffle`.

    It keeps the loader's `seed`, so the order follows from that seed even in the ordinary
    DataLoader that Accelerate builds around this sampler.
    """

    def __init__(self, dataset: Any, generator: torch.Generator | None, seed: int | None) -> None:
        super().__init__(dataset, generator=generator)
        self.seed = None if generator else seed
        self.next_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = self.next_epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.seed is None:
            return super().__iter__()
        with seeded_globals(order_seed(self.seed, self.next_epoch)):
            order = list(RandomSampler(self.data_source))
        self.next_epoch += 1
        return iter(order)


def order_seed(seed: int, epoch: int) -> int:
    """Return the seed from which a sampler draws the order of an epoch."""
    return int(seed_for(Purpose.ORDER, seed, epoch).generate_state(1)[0])


class InOrder(_KnowsEpoch, SequentialSampler):
    """The default sampler without."""


class Draws:
    """One epoch's randomness: the generators as they were at its start, and its batches' seeds.

    With no `seed` it draws what torch's loader would, so `torch.manual_seed` gives the same order.
    """

    def __init__(self, generator: torch.Generator | None, seed: int | None, epoch: int) -> None:
        self.generator, self.seed, self.epoch = generator, seed, epoch
        self.start = self._states()
        self.is_replay = False
        self.worker_seed = 0

    def steps(self, keys: Iterable[Any], skip: int, draws_seed: bool) -> Iterator[Step]:
        """A step for each of the sampler's `keys`, after the first so many."""
        with self._at_start():
            base = self.seed
            if base is None and draws_seed:
                base = int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))
            elif base is None:  # torch's persistent workers draw none after the first epoch.
                base = int(np.sum(self.start["torch"].numpy().view(np.uint32), dtype=np.int64))
            rest = iter(keys)
            first = [*islice(rest, skip, skip + 1)]  # Most samplers draw their whole order now.
        rank = torch.distributed.get_rank() if _is_distributed() else 0
        self.worker_seed = base
        if self.seed is not None:
            self.worker_seed = int(
                seed_for(Purpose.WORKER, base, self.epoch, rank).generate_state(1)[0]
            )
        seeds = np.random.default_rng(seed_for(Purpose.BATCH, base, self.epoch, rank))
        blocks = (seeds.integers(2**63, size=256).tolist() for _ in count())
        return map(Step, chain(first, rest), islice(chain.from_iterable(blocks), skip, None))

    def _states(self) -> dict[str, Any]:
        """As tensors and plain values, which `weights_only` loads."""
        kind, words, *position = np.random.get_state()
        return {
            "torch": torch.get_rng_state(),
            "generator": self.generator.get_state() if self.generator else None,
            "numpy": (kind, torch.from_numpy(words.astype(np.int64)), *position),  # type: ignore[attr-defined]
            "python": random.getstate(),
        }

    @contextmanager
    def _at_start(self) -> Iterator[None]:
        if self.is_replay and self.generator and self.start["generator"] is not None:
            self.generator.set_state(self.start["generator"].cpu())
        if self.seed is not None:
            with seeded_globals(order_seed(self.seed, self.epoch)):
                yield
        elif self.is_replay:
            with seeded_globals(0):  # It puts the generators back afterwards.
                kind, words, *position = self.start["numpy"]
                np.random.set_state((kind, words.cpu().numpy().astype(np.uint32), *position))
                version, state, gauss = self.start["python"]
                random.setstate((version, tuple(state), gauss))
                torch.set_rng_state(self.start["torch"].cpu())
                yield
        else:
            yield


def by_length(batches: Iterable[list[int]], lengths: np.ndarray) -> Iterator[list[int]]:
    """The same rows, with those of similar lengths together in a batch."""
    listed = list(batches)
    size, rng = len(listed[0]), np.random.default_rng(listed[0])
    whole = [rows for rows in listed if len(rows) == size]
    for start in range(0, len(whole), pool := pool_steps(len(whole))):
        rows = np.concatenate(whole[start : start + pool])
        yield from rows[bucketed(lengths[rows], size, rng)].reshape(-1, size).tolist()
    yield from listed[len(whole) :]


def without_padding(batches: Iterable[list[int]], sampler: DistributedSampler) -> list[list[int]]:
    """Leave out the sample that a DistributedSampler repeats to make the ranks' shares equal.

    The ranks keep equal numbers of batches if they can, as a step may wait for the others.
    """
    listed = [list(rows) for rows in batches]
    last_place = (len(sampler) - 1) * sampler.num_replicas + sampler.rank
    is_padded = last_place >= len(sampler.dataset) and sum(map(len, listed)) == len(sampler) > 1  # type: ignore[arg-type]
    if is_padded and len(listed[-1]) > 1:
        listed[-1].pop()
    elif is_padded and len(listed[-2]) > 1:
        listed[-1] = [listed[-2].pop()]
    elif is_padded and not torch.is_grad_enabled():  # In training, every rank has to take a step.
        listed.pop()
    return listed


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
