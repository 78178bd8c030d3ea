"""The process engine: one `DataLoader`, whose workers serve every split."""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from stoker.errors import UserError
from stoker.loading import shared_buffers, worker
from stoker.loading.datasets import DatasetFetcher
from stoker.loading.main_guard import UNGUARDED_STATUS, exit_if_unguarded, unguarded_error
from stoker.loading.pickling import pickle_for_workers
from stoker.loading.plan import Step
from stoker.loading.settings import Settings
from stoker.private import set_worker_dataset, shut_down_workers, workers_of


class ProcessEngine:
    """Runs the fetchers in the worker processes of one `DataLoader`."""

    def __init__(self, fetchers: Mapping[str, worker.Fetcher], settings: Settings) -> None:
        self.fetchers, self.settings = fetchers, settings
        self._jobs = _Jobs()
        self._loader: DataLoader | None = None
        self._batches: Any = None  # The DataLoader's iterator.
        self._status_buffers: list[Any] = []
        self._kill = partial(_kill, [])

    def run(self, split: str, steps: Iterator[Step]) -> Generator[Any, None, None]:
        handed_out: deque[Step] = deque()

        def jobs(again: list[Step]) -> Iterator[tuple[str, Step]]:
            for step in chain(again, steps):
                handed_out.append(step)
                yield split, step

        # A DataLoader runs one pass at a time. If another pass takes the workers, as validation
        # in mid-epoch does, this one later asks again for the steps that it had not received.
        mine: Iterator[tuple[str, Step]] = iter(())
        try:
            while True:
                if self._jobs.current is not mine:
                    mine = jobs(list(handed_out))
                    handed_out.clear()
                    self._begin(mine)
                batch = next(self._batches, _END)
                if batch is _END:
                    return
                if isinstance(batch, UserError):
                    raise batch
                handed_out.popleft()
                yield batch
        except RuntimeError as error:
            if any(process.exitcode == UNGUARDED_STATUS for process in self._workers()):
                raise unguarded_error() from None
            if str(error).startswith("DataLoader timed out"):
                raise worker.timed_out(self.settings.timeout, self._status_buffers) from None
            self.explain(error)
            raise
        finally:
            if not self.settings.persistent_workers and self._jobs.current is mine:
                self._stop_workers()

    def explain(self, error: BaseException) -> None:
        """Name the sample that a dead worker held. torch reports a death from a signal handler,
        so the error can surface anywhere in the main thread."""
        for process, status_buffer in zip(self._workers(), self._status_buffers, strict=False):
            if process.exitcode and status_buffer.value:
                error.add_note(f"The worker died while loading {worker.read_status(status_buffer)}")
                status_buffer.value = b""

    def close(self) -> None:
        self._stop_workers()
        self._loader, self._status_buffers = None, []

    def _begin(self, jobs: Iterator[tuple[str, Step]]) -> None:
        if not self.settings.persistent_workers:
            self._stop_workers()
        self._jobs.current = jobs
        with warnings.catch_warnings():  # The settings have their own warning about this.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self._loader is None:
                self._loader = self._make_loader()
            self._batches = iter(self._loader)
        atexit.unregister(self._kill)
        self._kill = partial(_kill, self._workers())
        atexit.register(self._kill)  # Or at exit, Python would wait for them for ever.

    def _make_loader(self) -> DataLoader:
        exit_if_unguarded()
        settings = self.settings
        worker.find_init_fn(settings.worker_init_fn)  # A wrong name fails before workers start.
        worker.limit_opencv_threads()
        context = multiprocessing.get_context(settings.start_method)
        self._status_buffers = [
            context.RawArray(ctypes.c_char, worker.STATUS_BYTES)
            for _ in range(settings.num_workers)
        ]
        dataset = _Batches(self.fetchers, self._status_buffers, settings)
        return DataLoader(
            dataset,
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=settings.num_workers,
            prefetch_factor=settings.prefetch_factor,
            pin_memory=settings.pin_memory,
            persistent_workers=settings.persistent_workers,
            timeout=settings.timeout,
            worker_init_fn=dataset.start,
            multiprocessing_context=context,
            # With none, each pass would draw from dropout's generator.
            generator=torch.Generator().manual_seed(torch.initial_seed() + next(_starts)),
        )

    def _workers(self) -> list[multiprocessing.Process]:
        return workers_of(self._batches)

    def _stop_workers(self) -> None:
        if self._batches is not None:
            shut_down_workers(self._batches)
        self._kill()
        for process in self._workers():
            shared_buffers.forget(process.pid or 0)
        atexit.unregister(self._kill)
        self._batches = self._jobs.current = None


_END = object()
_starts = count()  # Each start of workers has another seed, as `get_worker_info` shows it.


def _kill(processes: list[multiprocessing.Process]) -> None:
    if alive := [process for process in processes if process.is_alive()]:
        # Or torch would take these deaths for a crash.
        before = signal.signal(signal.SIGCHLD, signal.SIG_DFL) if _may_handle_children() else None
        for process in alive:
            process.kill()
            process.join(5)
        if before:
            signal.signal(signal.SIGCHLD, before)


def _may_handle_children() -> bool:
    return hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()


class _Jobs:
    """The DataLoader's sampler: the jobs of whichever pass has the workers."""

    current: Iterator[tuple[str, Step]] | None = None

    def __iter__(self) -> Iterator[tuple[str, Step]]:
        return self.current or iter(())


class _Batches(Dataset):
    """The DataLoader's dataset, whose every item is a whole batch."""

    def __init__(
        self, fetchers: Mapping[str, worker.Fetcher], status_buffers: list[Any], settings: Settings
    ) -> None:
        self.status_buffers, self.init_fn = status_buffers, settings.worker_init_fn
        self.fetchers, self.pickled_fetchers = fetchers, None
        # Besides those that are ahead, the user holds one, and the one before until it arrives.
        self.batches_in_use = (settings.prefetch_factor or 0) + 2
        if settings.start_method != "fork":
            # Sent through the start-up pipe, over 64 KB would make workers start one by one.
            pickled = pickle_for_workers(fetchers)
            self.fetchers, self.pickled_fetchers = (
                {},
                multiprocessing.RawArray(ctypes.c_char, len(pickled)),
            )
            self.pickled_fetchers.raw = pickled

    def start(self, number: int) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)  # The main process saves first, then ends this.
        threading.Thread(target=_end_with_parent, daemon=True).start()
        if self.pickled_fetchers is not None:
            self.fetchers = pickle.loads(self.pickled_fetchers.raw)
            worker.limit_opencv_threads()
            # End as a forked worker does. Finalising Python aborts if a batch is being sent.
            atexit.register(os._exit, 0)
        self.status_buffer = self.status_buffers[number]
        self.ring = shared_buffers.Ring(self.batches_in_use)
        self.fetchers = {split: self._sharing(each) for split, each in self.fetchers.items()}
        # A worker_init_fn expects get_worker_info().dataset to be the user's own Dataset.
        datasets = [getattr(fetcher, "dataset", self) for fetcher in self.fetchers.values()]
        for dataset in {id(dataset): dataset for dataset in datasets}.values():
            set_worker_dataset(dataset)
            worker.find_init_fn(self.init_fn)(number)

    def _sharing(self, fetcher: worker.Fetcher) -> worker.Fetcher:
        if isinstance(fetcher, DatasetFetcher) and fetcher.collate is default_collate:
            return replace(fetcher, collate=self.ring.collate)
        return fetcher

    def __getitem__(self, job: tuple[str, Step]) -> Any:
        split, step = job
        fetch = partial(worker.fetch, self.fetchers[split], step, self.status_buffer)
        try:  # A Dataset that wraps `Samples` would take a buffer for each sample.
            return self.ring.parcel(fetch, not isinstance(self.fetchers[split], DatasetFetcher))
        except UserError as error:
            return error  # If raised, torch would paste a traceback into its message.


def _end_with_parent() -> None:
    """Left to itself, an orphan would wait for ever to finish writing to a full pipe."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _unchanged(batch: Any) -> Any:
    return batch
