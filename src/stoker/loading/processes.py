"""The executor that makes batches in worker processes."""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from stoker.core import buffers, patches
from stoker.core.errors import UserError
from stoker.core.parallel import limit_opencv_threads
from stoker.core.spawning import (
    UNGUARDED_STATUS,
    NeedsInheritance,
    exit_if_unguarded,
    pickle_for_workers,
    unguarded_error,
)
from stoker.loading import worker
from stoker.loading.plan import Step
from stoker.loading.settings import Settings
from stoker.loading.worker import DatasetFetcher, Failed, StatusBuffer
from stoker.samples.batch import Fetcher


class _Handover(NamedTuple):
    """The setup data that a worker receives with its first job, and with renewed fetchers."""

    base_seed: int
    # None means that the worker inherited the fetchers when it started.
    pickled_fetchers: bytes | None


class _Job(NamedTuple):
    split: str
    number: int
    step: Step
    handover: _Handover | None


class ProcessExecutor:
    """Runs the fetchers in worker processes.

    A user's Dataset or transform may change between epochs, so each pass gives the workers a new
    copy, unless `persistent_workers=True` was set. Forked workers are restarted to get the copy.
    Spawned workers are slow to start, so they keep running and receive a new pickle.
    """

    def __init__(self, fetchers: Mapping[str, Fetcher], settings: Settings) -> None:
        self.fetchers, self.settings = fetchers, settings
        self._jobs = _Jobs()
        self._loader: DataLoader | None = None
        self._batches: Any = None
        self._status_buffers: list[StatusBuffer] = []
        self._kill: Callable[[], object] = lambda: None
        self._inherits = settings.start_method == "fork"
        # The number of workers that have the current fetchers. Workers take jobs in turn, so these
        # are always the first workers.
        self._workers_up_to_date = 0
        has_users_code = any(
            isinstance(fetcher, DatasetFetcher) or not fetcher.suits_threads
            for fetcher in fetchers.values()
        )
        self._renews = settings.renews_workers and has_users_code

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        if (first := next(steps, None)) is None:
            return
        numbered = enumerate(chain([first], steps))
        base_seed = first.seed % 2**62 if worker_seed is None else worker_seed
        awaited: dict[int, Step] = {}

        def jobs(repeated: list[tuple[int, Step]], pickled: bytes | None) -> Iterator[_Job]:
            for place, (number, step) in enumerate(chain(repeated, numbered)):
                awaited[number], handover = step, None
                if self._workers_up_to_date == place < self.settings.num_workers:
                    # A pickle of shared tensors can be loaded only once.
                    own = self._pickled_fetchers() if place else pickled
                    # Workers that restart during a pass must not repeat their random numbers.
                    offset = (number - place) * self.settings.num_workers
                    handover = _Handover(base_seed + offset, own)
                    self._workers_up_to_date += 1
                yield _Job(split, number, step, handover)

        if self._renews:
            self._workers_up_to_date = 0
            if self._inherits:
                self._stop_workers()
        # A DataLoader runs one pass at a time. If another pass takes the workers, as validation
        # in mid-epoch does, this pass later repeats the jobs whose batches it had not received.
        current: Iterator[_Job] = iter(())
        try:
            while True:
                if self._jobs.current is not current:
                    if not self.settings.persistent_workers:
                        self._stop_workers()
                    pickled = None if self._workers_up_to_date else self._pickled_fetchers()
                    current = jobs(list(awaited.items()), pickled)
                    self._begin(current)
                if (result := next(self._batches, None)) is None:
                    return
                number, batch = result
                del awaited[number]
                yield batch
        except RuntimeError as error:
            if any(process.exitcode == UNGUARDED_STATUS for process in self._workers()):
                raise unguarded_error() from None
            if str(error).startswith("DataLoader timed out"):
                raise worker.timed_out(self.settings.timeout, self._status_buffers) from None
            self.explain(error)
            raise
        finally:
            stays = self.settings.persistent_workers and not (self._renews and self._inherits)
            if not stays and self._jobs.current is current:
                self._stop_workers()

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that names the sample which a dead worker was loading.

        torch reports a worker's death from a signal handler, so the error can surface anywhere in
        the main thread.
        """
        for process, status_buffer in zip(self._workers(), self._status_buffers, strict=False):
            if process.exitcode and status_buffer.value:
                error.add_note(f"The worker died while loading {worker.read_status(status_buffer)}")
                status_buffer.value = b""

    def close(self) -> None:
        self._stop_workers()
        self._loader, self._status_buffers = None, []

    def _pickled_fetchers(self) -> bytes | None:
        """Pickle the fetchers for one worker, or return None if workers must inherit them."""
        if not self._inherits:
            try:
                return pickle_for_workers(self.fetchers)
            except NeedsInheritance:
                self.close()
                self._inherits = True
        return None

    def _begin(self, jobs: Iterator[_Job]) -> None:
        starts_workers = self._batches is None
        self._jobs.current = jobs
        with warnings.catch_warnings():
            # The settings have their own warning about too many workers.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self._loader is None:
                self._loader = self._make_loader()
            self._batches = iter(self._loader)
        if starts_workers:
            # The workers ignore SIGTERM, so at exit Python would wait for them for ever.
            self._kill = patches.call_at_exit(partial(_kill, self._workers()), before_others=True)

    def _make_loader(self) -> DataLoader:
        exit_if_unguarded()
        settings = self.settings
        # A wrong name should fail before any worker starts.
        worker.find_init_fn(settings.worker_init_fn)
        limit_opencv_threads()
        context = multiprocessing.get_context(settings.start_method)
        self._status_buffers = [
            context.RawArray(ctypes.c_char, worker.STATUS_BYTES)
            for _ in range(settings.num_workers)
        ]
        dataset = _Batches(self.fetchers if self._inherits else {}, self._status_buffers, settings)
        return DataLoader(
            dataset,
            sampler=self._jobs,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=settings.num_workers,
            prefetch_factor=settings.prefetch_factor,
            pin_memory=settings.pin_memory,
            persistent_workers=True,
            timeout=settings.timeout,
            worker_init_fn=dataset.start,
            multiprocessing_context=context,
            in_order=settings.in_order,
            # Without its own generator, each pass would advance the global one that dropout uses.
            generator=torch.Generator(),
        )

    def _workers(self) -> list[multiprocessing.Process]:
        return patches.workers_of(self._batches)

    def _stop_workers(self) -> None:
        if self._batches is not None:
            patches.shut_down_workers(self._batches)
        self._kill()
        for process in self._workers():
            buffers.forget(process.pid or 0)
        self._loader = self._batches = self._jobs.current = None
        self._workers_up_to_date = 0


def _kill(processes: list[multiprocessing.Process]) -> None:
    if alive := [process for process in processes if process.is_alive()]:
        # torch's SIGCHLD handler would report these exits as a crash.
        before = signal.signal(signal.SIGCHLD, signal.SIG_DFL) if _may_handle_children() else None
        for process in alive:
            process.kill()
            process.join(5)
        if before:
            signal.signal(signal.SIGCHLD, before)


def _may_handle_children() -> bool:
    return hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()


class _Jobs:
    """The torch DataLoader's sampler. It yields the jobs of the pass that is using the workers."""

    current: Iterator[_Job] | None = None

    def __iter__(self) -> Iterator[_Job]:
        return self.current or iter(())


class _Batches(Dataset):
    """The torch DataLoader's dataset, in which every item is a whole batch. It runs in a worker."""

    def __init__(
        self,
        fetchers: Mapping[str, Fetcher],
        status_buffers: list[StatusBuffer],
        settings: Settings,
    ) -> None:
        self.fetchers, self.status_buffers = fetchers, status_buffers
        self.init_fn, self.is_forked = settings.worker_init_fn, settings.start_method == "fork"
        # Besides the prefetched batches, the user holds one batch while the next one arrives.
        self.batches_in_use = (settings.prefetch_factor or 0) + 2

    def start(self, worker_id: int) -> None:
        # On Ctrl-C or SIGTERM the main process saves a checkpoint first, and then ends the workers.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        if not self.is_forked:
            # Exit as a forked worker does, because Python's shutdown aborts if a batch is being
            # sent.
            atexit.register(os._exit, 0)
        self.worker_id, self.status_buffer = worker_id, self.status_buffers[worker_id]
        self.ring = buffers.Ring(self.batches_in_use)

    def __getitem__(self, job: _Job) -> tuple[int, Any]:
        if job.handover:
            self._take_over(job.handover)
        fetcher = self.fetchers[job.split]
        is_dataset = isinstance(fetcher, DatasetFetcher)
        patches.set_worker_dataset(getattr(fetcher, "dataset", self))
        fetch = partial(
            worker.fetch, fetcher, job.step, self.status_buffer, seeds_globals=self.seeds_globals
        )
        try:
            # A Dataset that wraps `Samples` would take a shared buffer for each sample.
            return job.number, self.ring.parcel(fetch, serves_fields=not is_dataset)
        except UserError as error:
            return job.number, Failed(error)
        except Exception:
            return job.number, Failed(patches.current_error_of_worker(self.worker_id))

    def _take_over(self, handover: _Handover) -> None:
        """Set up this worker as torch sets up a new one: copy, seed, and call `worker_init_fn`."""
        if handover.pickled_fetchers is not None:
            self.fetchers = {}
            self.fetchers = pickle.loads(handover.pickled_fetchers)
        limit_opencv_threads()
        patches.seed_worker(handover.base_seed)
        self.fetchers = {split: self._sharing(each) for split, each in self.fetchers.items()}

        init_fn = worker.find_init_fn(self.init_fn)
        of_datasets = [each for each in self.fetchers.values() if isinstance(each, DatasetFetcher)]
        datasets = {id(each.dataset): each.dataset for each in of_datasets}
        before = worker.global_states(), [each.transform_generators() for each in of_datasets]
        for dataset in datasets.values() or [self]:
            # A worker_init_fn expects get_worker_info().dataset to be the user's own Dataset.
            patches.set_worker_dataset(dataset)
            init_fn(self.worker_id)
        # If the user's function has seeded the generators, they are not reseeded for each batch.
        is_lightnings = patches.is_lightnings_worker_init_fn(init_fn)
        self.seeds_globals = is_lightnings or worker.global_states() == before[0]
        for fetcher, generators in zip(of_datasets, before[1], strict=True):
            fetcher.leave_reseeded_transforms(generators)

    def _sharing(self, fetcher: Fetcher) -> Fetcher:
        if not isinstance(fetcher, DatasetFetcher):
            return fetcher
        is_default = fetcher.collate is default_collate
        return replace(fetcher, collate=self.ring.collate if is_default else fetcher.collate)


def _end_with_parent() -> None:
    """Exit when the parent dies. An orphan would wait for ever to write to a full pipe."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _unchanged(batch: Any) -> Any:
    return batch
