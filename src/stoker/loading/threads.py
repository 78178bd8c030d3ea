"""The executors that start no process: the calling thread, worker threads, and the device."""

import ctypes
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from stoker.core.console import size
from stoker.core.host import Host
from stoker.core.parallel import limit_opencv_threads
from stoker.loading import worker
from stoker.loading.plan import Step
from stoker.loading.settings import Settings
from stoker.loading.worker import DatasetFetcher, StatusBuffer
from stoker.samples.batch import HeldRows, Holdable, pin

_Task = tuple[Callable[[Any], Any], Future]  # The function is given its thread's status buffer.

# The fraction of GPU memory that the data may take. The rest is for the model.
SHARE_OF_GPU = 0.5


class InlineExecutor:
    """Makes each batch in the calling thread, at the moment when the batch is requested."""

    def __init__(self, fetchers: Mapping[str, worker.Fetcher], settings: Settings) -> None:
        self.fetchers, self.settings = fetchers, settings

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        limit_opencv_threads()
        status_buffer = ctypes.create_string_buffer(worker.STATUS_BYTES)
        fetcher = self.fetchers[split]
        if isinstance(fetcher, DatasetFetcher):
            # A new fetcher searches the Dataset again for transforms, which may have been replaced.
            fetcher = replace(fetcher)
        for step in steps:
            try:
                batch = worker.fetch(fetcher, step, status_buffer)
            except Exception as error:
                batch = worker.Failed(error)
            yield pin(batch) if self.settings.pin_memory else batch

    def explain(self, error: BaseException) -> None:
        """Do nothing, because an error from the calling thread already has its context."""

    def close(self) -> None:
        """Do nothing, because there are no workers to stop."""


class ThreadExecutor(InlineExecutor):
    """Runs the fetchers in threads, which start at the first batch and serve every split.

    Unlike the threads of a `ThreadPoolExecutor`, these are daemons, so a hung read cannot keep the
    run alive.
    """

    def __init__(self, fetchers: Mapping[str, worker.Fetcher], settings: Settings) -> None:
        super().__init__(fetchers, settings)
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._status_buffers: list[StatusBuffer] = []
        self._stop: weakref.finalize | None = None

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        ahead = self.settings.num_workers * (self.settings.prefetch_factor or 1)
        pending: deque[Future] = deque()
        try:
            pending.extend(self._submit(split, step) for step in islice(steps, ahead))
            while pending:
                pending.remove(future := self._next_finished(pending))
                try:
                    batch = future.result()
                except Exception as error:
                    batch = worker.Failed(error)
                pending.extend(self._submit(split, step) for step in islice(steps, 1))
                yield batch
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        if self._stop:
            self._stop()
        self._stop = None

    def _next_finished(self, pending: deque[Future]) -> Future:
        """Return the future whose batch is to be yielded next."""
        timeout = self.settings.timeout
        if self.settings.in_order and not timeout:
            return pending[0]
        candidates = [pending[0]] if self.settings.in_order else pending
        if not (done := wait(candidates, timeout or None, FIRST_COMPLETED).done):
            raise worker.timed_out(timeout, self._status_buffers)
        return next(future for future in pending if future in done)

    def _submit(self, split: str, step: Step) -> Future:
        if self._stop is None:
            self._start()
        future: Future = Future()
        task = partial(worker.fetch, self.fetchers[split], step, seeds_globals=False)
        self._tasks.put((task, future))
        return future

    def _start(self) -> None:
        limit_opencv_threads()
        init = worker.find_init_fn(self.settings.worker_init_fn)
        gpu = torch.cuda.current_device() if self.settings.pin_memory else None
        count, torch_threads = self.settings.num_workers, torch.get_num_threads()
        self._tasks = SimpleQueue()
        self._status_buffers = [
            ctypes.create_string_buffer(worker.STATUS_BYTES) for _ in range(count)
        ]
        threads: list[threading.Thread] = []
        self._stop = weakref.finalize(self, _stop, self._tasks, threads)
        try:
            for number, status_buffer in enumerate(self._status_buffers):
                ready: Future = Future()
                arguments = (number, init, ready, self._tasks, status_buffer, gpu)
                name = f"loader-{number}"
                threads.append(threading.Thread(None, _work, name, arguments, daemon=True))
                threads[-1].start()
                ready.result()
        finally:
            # The workers' calls also changed the default for new threads, so restore it.
            torch.set_num_threads(torch_threads)


def _work(
    number: int,
    init: Callable[[int], object],
    ready: Future,
    tasks: SimpleQueue[_Task | None],
    status_buffer: StatusBuffer,
    gpu: int | None,
) -> None:
    def start() -> None:
        # torch initialises a thread on first use, which would undo the limit below.
        torch.get_num_threads()
        torch.set_num_threads(1)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        init(number)

    def make(task: Callable[[Any], Any]) -> Any:
        batch = task(status_buffer)
        return batch if gpu is None else pin(batch)

    _settle(ready, start)
    for task, future in iter(tasks.get, None):
        _settle(future, make, task)


def _settle(future: Future, function: Callable[..., Any], *arguments: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


def _stop(tasks: SimpleQueue[_Task | None], threads: list[threading.Thread]) -> None:
    for _ in threads:
        tasks.put(None)
    deadline = time.monotonic() + 2
    for thread in threads:
        if thread is not threading.current_thread():  # The garbage collector runs on any thread.
            thread.join(max(0, deadline - time.monotonic()))


def why_not_resident(fetchers: Mapping[str, Any], device: torch.device, host: Host) -> str | None:
    """Return the reason why these splits cannot be kept on the device, or None if they can."""
    if not all(isinstance(fetcher, Holdable) for fetcher in fetchers.values()):
        return "only images and arrays can be held there."
    for fetcher in fetchers.values():
        if cause := fetcher.why_not_held():
            return cause
    needed, room = sum(fetcher.held_bytes() for fetcher in fetchers.values()), host.spare_ram
    if device.type == "cuda":
        room = int(SHARE_OF_GPU * torch.cuda.get_device_properties(device).total_memory)
    if needed > room:
        return f"the data would take {size(needed)} there, but the limit is {size(room)}."
    return None


class ResidentExecutor:
    """Makes batches on the device, for `data.cache=device`.

    The indices and random crops of a whole epoch are copied to the device at the epoch's start, so
    a step copies nothing.
    """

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
        table = torch.from_numpy(
            np.concatenate([*(held.draw(step.rows, step.seed) for step in planned)], dtype=np.int64)
        )
        parts = table.to(self.device).split([len(step.rows) for step in planned])
        for step, drawn in zip(planned, parts, strict=True):
            batch = held.batch(drawn)
            batch.seed = step.seed
            yield batch

    def explain(self, error: BaseException) -> None:
        """Do nothing, because there are no workers."""

    def close(self) -> None:
        self._held.clear()
