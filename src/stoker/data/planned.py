"""The order of a run, for `stoker.loader`, `image_loader` and `text_loader`."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from stoker.data.loaders import Loaders
from stoker.errors import UserError
from stoker.loading.loader import Loader

STATE_VERSION = 1


class Planned(DistributedSampler):
    """The one split of some `Loaders`, as a torch sampler.

    A `stoker.DataLoader` that has it takes this rank's share of each of its steps. It is a
    DistributedSampler so that Lightning adds none. To any other loader it gives every row, once.
    """

    def __init__(self, loaders: Loaders, keeps_index: bool) -> None:
        """With `keeps_index`, a batch's `index` is a row from before any split."""
        self.loaders, self.keeps_index = loaders, keeps_index
        [self.split] = loaders
        # Each is an epoch and a step: where the batches that were given end, and where a new loop
        # would start. They differ while a loop is under way.
        self._reached = self._next = (0, 0)

    def __len__(self) -> int:
        return sum(len(step.rows) for step in self._whole_epoch())

    def __iter__(self) -> Iterator[int]:
        rows = [row for step in self._whole_epoch() for row in step.rows.tolist()]
        self._next = self._next[0] + 1, 0
        return iter(rows)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. If a loaded state lies in that epoch, it still holds."""
        if epoch != self._next[0]:
            self._next = epoch, 0
        self._reached = self._next

    def share(self) -> Loader:
        """The loader of this rank's part of every step."""
        if dist.is_available() and dist.is_initialized():
            return self.loaders.share(self.split, dist.get_rank(), dist.get_world_size())
        return self.loaders.share(self.split, 0, 1)

    def batches(self) -> Iterator[Any]:
        """Those of the next epoch, or of the rest of a loaded one."""
        epoch, start = self._reached = self._next
        self._next = epoch + 1, 0
        self.share()
        loader = self.loaders.pass_from(self.split, epoch, start, prepared=True)
        loader.yields_failures = True
        with closing(iter(loader)) as batches:  # type: ignore[type-var]
            for step, batch in enumerate(batches, start + 1):
                self._reached = epoch, step
                yield batch
        self._reached = self._next

    def state_dict(self) -> dict[str, Any]:
        epoch, step = self._reached
        return {"format_version": STATE_VERSION, "epoch": epoch, "step": step, **self._fixed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_state(state, [STATE_VERSION], self._fixed())
        self._reached = self._next = state["epoch"], state["step"]

    def _whole_epoch(self) -> Iterator[Any]:
        plan: Any = self.loaders.plans[self.split]
        return replace(plan, rank=0, ranks=1).steps(self._next[0])

    def _fixed(self) -> dict[str, int]:
        """What decides the samples of each step."""
        return {
            "seed": self.loaders.context.seed,
            "batch_size": self.loaders.request.batch_size,
            "samples": len(self.loaders.splits[self.split]),
            "ranks": self.share().plan.ranks,
        }


def check_state(state: dict[str, Any], versions: list[int], fixed: dict[str, Any]) -> None:
    """Refuse a state whose steps held other samples than this loader's do."""
    if state.get("format_version") not in versions:
        raise UserError(
            "This is no state of this kind of Stoker loader, or is that of a newer version."
        )
    for name, value in fixed.items():
        if state[name] != value:
            raise UserError(
                f"The loader's state was saved with {name}={state[name]}, and it now has "
                f"{name}={value}, so its steps hold other samples. Restore that, or leave the "
                f"state out and start the epoch again with set_epoch({state['epoch']})."
            )
