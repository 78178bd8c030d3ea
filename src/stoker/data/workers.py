"""Workers for a stranger's Dataset, which are chosen so that they cannot change its samples."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

from stoker.console import log
from stoker.errors import UserError
from stoker.loading.batch import tensor_bytes, tensors_in
from stoker.loading.datasets import DatasetFetcher
from stoker.loading.host import Host
from stoker.loading.loader import Engine, make_engine
from stoker.loading.main_guard import is_guarded
from stoker.loading.pickling import pickle_for_workers
from stoker.loading.plan import Step
from stoker.loading.settings import LoaderRequest, Settings, Workload, resolve
from stoker.loading.snapshot import snapshot

CHEAP_S = 0.002  # A batch that is made faster than this gains nothing from a process.
_TIMED_BATCHES = 3


class DatasetWorkers:
    """Runs a Dataset's steps. Its workers stay until the Dataset changes.

    If their number was left out, the first few batches are made in the calling thread. They show
    whether workers would be safe, and whether they would help.
    """

    def __init__(self, fetcher: DatasetFetcher, request: LoaderRequest, host: Host) -> None:
        self.fetcher, self.request, self.host = fetcher, request, host
        self._engine: Engine | None = None
        self._copied: int | None = None  # The snapshot of what the worker processes were given.
        self._is_chosen = request.num_workers == "auto"
        self._seconds: list[float] | None = [] if self._is_chosen else None  # Until it is decided.
        self._workload = Workload(fetcher.suits_threads, 0)
        self._use(replace(request, num_workers=0) if self._is_chosen else request)

    def run(self, steps: Iterator[Step]) -> Generator[Any, None, None]:
        """The batches of these steps, in order."""
        if self._seconds is not None:
            yield from self._try_out(steps, self._seconds)
        if self.settings.start_method and self.request.persistent_workers == "auto":
            now = self._snapshot()
            if now is None or now != self._copied:
                self.close()
            self._copied = now
        if self._is_chosen and self.settings.num_workers:
            steps = yield from self._on_workers(steps)
        yield from self._batches(steps)

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _batches(self, steps: Iterator[Step]) -> Generator[Any, None, None]:
        assert self._engine
        return self._engine.run("", steps)

    def _try_out(self, steps: Iterator[Step], seconds: list[float]) -> Iterator[Any]:
        if not seconds:
            self._copied = self._snapshot()
        for step in steps:
            started = time.perf_counter()
            [batch] = self._batches(iter([step]))
            seconds.append(time.perf_counter() - started)
            is_elsewhere = any(not tensor.is_cpu for tensor in tensors_in(batch))
            self._workload = replace(self._workload, batch_bytes=tensor_bytes(batch))
            yield batch
            # The first may also have imported something, so one that is slow is timed again.
            if len(seconds) == _TIMED_BATCHES or seconds[-1] > 50 * CHEAP_S or is_elsewhere:
                self._seconds = None
                self._choose(min(seconds), is_elsewhere)
                return

    def _choose(self, seconds: float, is_elsewhere: bool) -> None:
        settings = resolve(self.request, self.host, self._workload)
        if is_elsewhere:
            self._stay_inline("the batches are not on the CPU")
        elif seconds < CHEAP_S and self.request.prefer.num_workers == "auto":
            self._stay_inline("these batches take less time to make than to hand over")
        elif cause := settings.start_method and self._why_no_process(settings):
            self._stay_inline(cause)
        else:
            self._use(self.request)

    def _why_no_process(self, settings: Settings) -> str | None:
        if self.host.in_a_daemon:
            return "this process may start no others"
        if (now := self._snapshot()) is None:
            return "the Dataset holds something, such as an open file, that a process cannot share"
        if now != self._copied:
            return "the Dataset keeps state, which a worker's copy would not follow"
        if settings.start_method != "fork":
            if not is_guarded():
                return 'the script has no `if __name__ == "__main__":`, which a new process needs'
            try:
                pickle_for_workers(self.fetcher)
            except UserError as error:
                return str(error).partition(". ")[0]
        return None

    def _on_workers(self, steps: Iterator[Step]) -> Generator[Any, None, Iterator[Step]]:
        """If the workers will not do, this returns the steps that are left."""
        handed_out: deque[Step] = deque()
        settings_before = self._attributes()

        def noted() -> Iterator[Step]:
            for step in steps:
                handed_out.append(step)
                yield step

        with closing(self._batches(noted())) as batches:
            while self._attributes() == settings_before:
                try:
                    batch = next(batches)
                except StopIteration:
                    return iter(())
                except Exception as error:  # If it is the Dataset's own, it comes again inline.
                    log.debug("A worker failed.", exc_info=error)
                    cause = f"a worker failed with {type(error).__name__}"
                    break
                handed_out.popleft()
                yield batch
            else:
                cause = "the Dataset is changed in mid-epoch"
        self._stay_inline(cause)
        return chain(handed_out, steps)

    def _attributes(self) -> list[int]:
        """A look at the Dataset that is quick enough for every batch."""
        if not self.settings.start_method:
            return []
        return [*map(id, getattr(self.fetcher.dataset, "__dict__", {}).values())]

    def _snapshot(self) -> int | None:
        return snapshot((self.fetcher.dataset, self.fetcher.collate))

    def _stay_inline(self, cause: str) -> None:
        self._use(replace(self.request, num_workers=0))
        self.settings.reasons["num_workers"] = cause

    def _use(self, request: LoaderRequest) -> None:
        self.close()
        self.settings = resolve(request, self.host, self._workload)
        self._engine = make_engine({"": self.fetcher}, self.settings)
