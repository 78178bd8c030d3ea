"""`data.cache=device`: an engine that keeps each split on the model's device."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from stoker.console import size
from stoker.loading.batch import Batch
from stoker.loading.host import Host
from stoker.loading.plan import Step

SHARE_OF_GPU = 0.5  # The rest is for the model.
_CHUNK = 256


class HeldCrops(Protocol):
    """A field on the device whose batches follow from three whole numbers for each sample."""

    nbytes: int

    def upload(self, device: torch.device) -> None: ...

    def draw(self, step: Step) -> np.ndarray: ...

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

    def draw(self, step: Step) -> np.ndarray:
        """Whole numbers that say how to make each sample of a step. The first is its row."""
        return np.column_stack([step.rows, *(crops.draw(step) for crops in self.crops.values())])

    def batch(self, drawn: torch.Tensor) -> Batch:
        """This runs on the device, and must not wait for it."""
        rows, batch = drawn[:, 0], Batch()
        for number, (name, crops) in enumerate(self.crops.items()):
            batch[name] = crops.batch(rows, drawn[:, 1 + 3 * number : 4 + 3 * number])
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


def why_not_resident(fetchers: Mapping[str, Any], device: torch.device, host: Host) -> str | None:
    """The cause, if these splits cannot be held on the device."""
    if not all(isinstance(fetcher, Holdable) for fetcher in fetchers.values()):
        return "only images and arrays can be held there."
    for fetcher in fetchers.values():
        if cause := fetcher.why_not_held():
            return cause
    needed, room = sum(fetcher.held_bytes() for fetcher in fetchers.values()), host.spare_ram
    if device.type == "cuda":
        room = int(SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory)
    if needed > room:
        return f"the data would take {size(needed)} there, and may have {size(room)}."
    return None


class ResidentExecutor:
    """An epoch's rows and random draws go to the device at its start, so a step sends nothing."""

    def __init__(self, fetchers: Mapping[str, Any], device: torch.device) -> None:
        self.fetchers: Mapping[str, Holdable] = fetchers
        self.device, self._held = device, dict[str, HeldRows]()

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        if not (planned := list(steps)):
            return
        if split not in self._held:
            self._held[split] = self.fetchers[split].hold(self.device)
        held = self._held[split]
        table = torch.from_numpy(np.concatenate([*map(held.draw, planned)], dtype=np.int64))
        parts = table.to(self.device).split([len(step.rows) for step in planned])
        for step, drawn in zip(planned, parts, strict=True):
            batch = held.batch(drawn)
            batch.seed = step.seed
            yield batch

    def explain(self, error: BaseException) -> None:
        """There are no workers to tell of."""

    def close(self) -> None:
        self._held.clear()
