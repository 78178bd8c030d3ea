"""Choose workers for a Dataset, and run its steps on them."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

from stoker.console import log
from stoker.data.known_datasets import innermost, is_torchvisions
from stoker.data.packing import CachedDataset
from stoker.errors import UserError
from stoker.loading.datasets import DatasetFetcher
from stoker.loading.host import Host
from stoker.loading.loader import make_engine
from stoker.loading.main_guard import is_guarded
from stoker.loading.pickling import pickled_size
from stoker.loading.plan import Step
from stoker.loading.settings import LoaderRequest, Workload, resolve
from stoker.loading.worker import Failed

UNKNOWN_CLASS = "the Dataset's class is unknown, so name num_workers or a preset to get some"
# A photo of 224 x 224 pixels in float32, which stands in for a sample of unknown size.
_USUAL_SAMPLE_BYTES = 600_000


def is_safe_in_workers(dataset: Any) -> bool:
    """Return True if a Dataset is known to hold no open file or state that a worker could spoil."""
    return all(
        is_torchvisions(part)
        or isinstance(part, CachedDataset)
        or getattr(part, "suits_threads", False)
        for part in innermost(dataset)
    )


def without_automatic_settings(request: LoaderRequest) -> LoaderRequest:
    """Turn pinning off unless it was asked for, as torch does."""
    return replace(request, pin_memory=request.pin_memory is True)


class DatasetWorkers:
    """Runs a Dataset's steps.

    If Stoker chose the workers, a script that ran without any must keep running. So there are none
    where they could not start, and the calling thread takes over if one of them fails.
    """

    def __init__(
        self,
        fetcher: DatasetFetcher,
        request: LoaderRequest,
        host: Host,
        has_preset: bool,
        in_order: bool,
    ) -> None:
        self.fetcher, self.host, self.in_order = fetcher, host, in_order
        is_trusted = has_preset or is_safe_in_workers(fetcher.dataset)
        self.request = request if is_trusted else without_automatic_settings(request)
        self._is_chosen = request.num_workers == "auto"
        self._use(None if is_trusted else UNKNOWN_CLASS)
        self._may_be_unable = self._is_chosen and bool(self.settings.start_method)

    def run(self, steps: Iterator[Step], worker_seed: int) -> Generator[Any, None, None]:
        """Yield the batch of each step, or `Failed` in its place."""
        if self._may_be_unable:
            self._may_be_unable = False
            self._use(self._why_no_process())
        if self._is_chosen and self.settings.start_method:
            steps = yield from self._until_a_worker_fails(steps, worker_seed)
        yield from self._engine.run("", steps, worker_seed)

    def close(self) -> None:
        self._engine.close()

    def _why_no_process(self) -> str | None:
        if self.host.in_a_daemon:
            return "this process may start no others"
        if self.settings.start_method != "fork":
            if not is_guarded():
                return 'the script has no `if __name__ == "__main__":`, which a new process needs'
            try:
                pickled_size(self.fetcher)
            except UserError as error:
                return str(error).partition(". ")[0]
        return None

    def _until_a_worker_fails(
        self, steps: Iterator[Step], worker_seed: int
    ) -> Generator[Any, None, Iterator[Step]]:
        """Yield the workers' batches, and return the steps that are left after a failure."""
        handed_out: deque[Step] = deque()

        def noted() -> Iterator[Step]:
            for step in steps:
                handed_out.append(step)
                yield step

        with closing(self._engine.run("", noted(), worker_seed)) as batches:
            while True:
                try:
                    batch = next(batches)
                except StopIteration:
                    return iter(())
                except Exception as error:
                    batch = Failed(error)
                if isinstance(batch, Failed):
                    break
                handed_out.popleft()
                yield batch
        # If the error is the Dataset's own, the calling thread meets it again and raises it.
        log.debug("A worker failed.", exc_info=batch.error)
        self.close()
        self._use(f"a worker failed with {type(batch.error).__name__}")
        return chain(handed_out, steps)

    def _use(self, why_no_workers: str | None) -> None:
        batch_bytes = self.request.batch_size * _sample_bytes(self.fetcher.dataset)
        workload = Workload(
            self.fetcher.suits_threads,
            batch_bytes if self._is_chosen else 0,
            why_no_workers=why_no_workers,
        )
        settings = resolve(self.request, self.host, workload)
        # The calling thread can take over only if it knows which steps are left.
        keeps_order = self.in_order or (self._is_chosen and bool(settings.start_method))
        self.settings = replace(settings, in_order=keeps_order)
        self._engine = make_engine({"": self.fetcher}, self.settings)


def _sample_bytes(dataset: Any) -> int:
    """Estimate the size of a transformed sample without reading one."""
    first = next(innermost(dataset))
    if isinstance(first, CachedDataset):
        return first.entry.nbytes // len(first) * (4 if first.transform else 1)
    # The CIFAR and MNIST families hold their pixels as `data`.
    shape = getattr(getattr(first, "data", None), "shape", None) if is_torchvisions(first) else None
    return 4 * math.prod(shape[1:]) if shape else _USUAL_SAMPLE_BYTES
