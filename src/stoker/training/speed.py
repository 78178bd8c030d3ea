"""Measure training throughput, the time spent waiting for data, and memory and GPU use."""

import statistics
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from stoker.core.console import log, size
from stoker.core.patches import logger_step, watch_fetching
from stoker.loading.known_datasets import CachedDataset
from stoker.loading.loader import DataLoader as StokerLoader
from stoker.loading.samplers import PlanSampler
from stoker.reports.summary import LoaderFacts, verdict
from stoker.samples.batch import samples_in
from stoker.samples.samples import Samples

# The fraction of one core that the monitor thread may use. The thread sleeps to stay below this.
COST_SHARE = 0.005
GROWTH_BYTES, GROWTH_SHARE = 200_000_000, 0.1

# This many pairs of CUDA events may be pending before the oldest pair is read.
_EVENTS_AT_ONCE = 32


def tree_memory(process: psutil.Process) -> tuple[int, int]:
    """Return the memory of a process and its children in bytes, with and without mapped files.

    Shared pages are counted once.
    """
    total = mapped = 0
    for member in (process, *process.children(recursive=True)):
        # A worker may exit at any moment.
        with suppress(psutil.Error, OSError):
            plain = member.memory_info()
            member_bytes = plain.rss
            with suppress(psutil.AccessDenied, OSError):
                full = member.memory_full_info()
                # Only Linux divides shared pages among processes (PSS). On other systems, shared
                # pages are counted for the main process.
                member_bytes = getattr(full, "pss", plain.rss if member is process else full.uss)
            total, mapped = total + member_bytes, max(mapped, getattr(plain, "shared", 0))
    return total, total - mapped


def steady_growth(samples: list[int]) -> int:
    """Return how many bytes memory use rose by, or 0 unless the rise was large and steady.

    The first fifth of the measurements is ignored, because caches are still filling.
    """
    fifth = len(samples) // 5
    if fifth < 3:
        return 0
    levels = [statistics.median(samples[n * fifth : (n + 1) * fifth]) for n in range(1, 5)]
    rise = levels[-1] - levels[0]
    throughout = all(after - before > rise / 10 for before, after in pairwise(levels))
    return int(rise) if throughout and rise > max(GROWTH_BYTES, GROWTH_SHARE * levels[0]) else 0


class ResourceMonitor(Callback):
    """A callback that records peak memory and GPU use, and warns if memory keeps growing."""

    def __init__(self) -> None:
        self.peak, self.cost_s, self.watched_s = 0, 0.0, 0.0
        self._private: list[int] = []
        self._gpu: list[float] = []
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        self._warned = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *others: Any
    ) -> None:
        # Start after the first step, so that start-up does not count as idle GPU time.
        if self._thread is None:
            self._done.clear()
            self._thread = threading.Thread(
                None, self._watch, "monitor", [pl_module.device], daemon=True
            )
            self._thread.start()

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        if self._thread:
            self._done.set()
            self._thread.join()
            self._thread = None

    on_exception = on_train_end

    def figures(self) -> dict[str, float | None]:
        return {
            "peak_memory_bytes": self.peak,
            "gpu_utilization": statistics.mean(self._gpu) if self._gpu else None,
            "monitor_share": self.cost_s / self.watched_s if self.watched_s else 0.0,
        }

    def _watch(self, device: torch.device) -> None:
        process, started, due = psutil.Process(), time.monotonic(), 0.0
        while True:
            if time.monotonic() >= due:
                before = time.thread_time()
                self._note_memory(process)
                due = time.monotonic() + (time.thread_time() - before) / COST_SHARE
            if self._done.wait(0.5):
                break
            if device.type == "cuda":
                # The driver does not report utilisation on MIG, or in some virtual machines.
                with suppress(Exception):
                    self._gpu.append(torch.cuda.utilization(device) / 100)
        self.cost_s += time.thread_time()
        self.watched_s += time.monotonic() - started
        self._note_memory(process)

    def _note_memory(self, process: psutil.Process) -> None:
        total, private = tree_memory(process)
        self.peak = max(self.peak, total)
        self._private.append(private)
        if len(self._private) > 2000:
            del self._private[::2]
        if not self._warned and (rise := steady_growth(self._private)):
            self._warned = True
            log.warning(
                f"Memory keeps growing: by {size(rise)} so far. Look for a list that keeps tensors "
                "or losses, or for a Dataset that holds a long Python list, which forked workers "
                "copy page by page; a NumPy array is not copied."
            )


class SpeedMonitor(Callback):
    """A callback that times the training steps, and how long each step waits for its batch.

    It works with any Trainer and any loader. After each epoch it logs `samples_per_s` and
    `wait_share`, the fraction of training time spent waiting for data. At the end it prints a
    verdict on whether the loader limits the speed. Validation and checkpointing are not counted.

    Args:
        quiet: If True, log and print nothing. The measurements are still available from `figures`.

    Example:
        >>> monitor = stoker.SpeedMonitor()
        >>> Trainer(max_epochs=3, callbacks=[monitor]).fit(module, train_loader)
        >>> wait_share = monitor.figures()["wait_share"]
    """

    _asked_at: float | None
    _unwatch: Callable[[], None]

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._reset(ranks=1)

    def figures(self) -> dict[str, float]:
        """Return the measurements of the latest `fit`, as under `speed` in `result.json`."""
        training_s = sum(self.steps_s)
        seconds = training_s or float("inf")
        return {
            "samples_per_s": self.samples * self._ranks / seconds,
            "wait_share": min(1.0, self.waited_s / seconds),
            "first_batch_s": self.first_batches_s[0] if self.first_batches_s else 0.0,
            "training_s": training_s,
            "noise": relative_error(self.steps_s),
        }

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset(trainer.world_size)
        self._on_gpu = pl_module.device.type == "cuda"
        self._unwatch = watch_fetching(trainer, before=self._ask, after=self._receive)
        # Lightning does not call this hook when it resumes in mid-epoch.
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Start timing now, because the workers start before the first batch is requested.
        self._since = self._asked_at = time.perf_counter()
        self._is_first, self._before = True, (len(self.steps_s), self.samples, self.waited_s)
        self._end = self._mark()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since, self._end = time.perf_counter(), self._mark()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        loader = trainer.train_dataloader
        # Stoker's loader knows the number of samples in a batch of any type. That number belongs to
        # this batch only if Lightning does not prefetch.
        is_known = isinstance(getattr(loader, "sampler", None), PlanSampler)
        self.samples += getattr(loader, "last_count", 0) if is_known else samples_in(batch)
        self._end, now = self._mark(), time.perf_counter()
        self.steps_s.append(now - self._since)
        self._since = now

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read_events(wait=True)
        steps, samples, waited_s = self._before
        if self.quiet or not (seconds := sum(self.steps_s[steps:])):
            return
        figures = {
            "samples_per_s": (self.samples - samples) * self._ranks / seconds,
            "wait_share": (self.waited_s - waited_s) / seconds,
        }
        trainer.callback_metrics.update({k: torch.tensor(v) for k, v in figures.items()})
        for logger in trainer.loggers:
            logger.log_metrics(figures, logger_step(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._unwatch()
        if self.quiet or not self.steps_s or not trainer.is_global_zero:
            return
        speed = self.figures()
        self.verdict = verdict(speed, self._loader_facts(trainer))
        trainer.print(
            f"speed   {speed['samples_per_s']:,.0f} samples/s, waited for data "
            f"{speed['wait_share']:.1%} of the time\nverdict {self.verdict}"
        )

    def on_exception(self, *arguments: Any, **keywords: Any) -> None:
        self._unwatch()

    def _reset(self, ranks: int) -> None:
        self.steps_s, self.samples, self.waited_s, self.verdict = array("f"), 0, 0.0, ""
        # The wait for the first batch of each epoch, in seconds.
        self.first_batches_s: list[float] = []
        self._ranks, self._on_gpu, self._is_first = ranks, False, False
        self._gaps: deque[tuple[Any, Any, float]] = deque()
        self._asked_at, self._unwatch = None, _do_nothing

    def _ask(self) -> None:
        self._asked_at = self._asked_at or time.perf_counter()

    def _receive(self) -> None:
        now = time.perf_counter()
        waited, self._asked_at = now - (self._asked_at or now), None
        if self._is_first:
            self.first_batches_s.append(waited)
            self._is_first = False
        if self._on_gpu:
            self._gaps.append((self._end, self._mark(), waited))
            self._read_events(wait=False)
        else:
            self.waited_s += waited

    def _mark(self) -> torch.cuda.Event | None:
        """Record a CUDA event, which completes when the GPU has finished the work queued so far."""
        if not self._on_gpu:
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _read_events(self, wait: bool) -> None:
        """Add the GPU's idle time between steps to `waited_s`.

        The GPU may still be busy while the CPU waits for a batch, and that time is not counted.
        """
        gaps = self._gaps
        while gaps and (wait or (len(gaps) > _EVENTS_AT_ONCE and gaps[0][1].query())):
            step_ended, batch_came, host_waited = gaps.popleft()
            # This blocks only at the end of an epoch.
            batch_came.synchronize()
            self.waited_s += min(host_waited, step_ended.elapsed_time(batch_came) / 1000)

    def _loader_facts(self, trainer: Trainer) -> LoaderFacts | None:
        loader = CombinedLoader(trainer.train_dataloader).flattened[0]
        if not isinstance(loader, DataLoader):
            return None
        is_stream = isinstance(loader.dataset, IterableDataset)
        advice = None
        if not is_stream and not isinstance(loader.dataset, CachedDataset | Samples):
            advice = "Make each sample once, with stoker.cached(dataset, transform=augmentation)."
        if isinstance(loader, StokerLoader) and not is_stream:
            workers, reasons = loader.settings.num_workers, loader.settings.reasons
            return LoaderFacts(workers, cache_advice=advice, why_no_workers=reasons["num_workers"])
        restarts_workers = sum(self.first_batches_s) > self.waited_s / 2
        return LoaderFacts(loader.num_workers, restarts_workers, is_stream, advice)


def relative_error(values: Sequence[float]) -> float:
    """Return the standard error of the mean, as a fraction of the mean.

    The error is estimated from blocks of consecutive values, to allow for drift in the machine's
    speed.
    """
    if len(values) < 2:
        return 0.0
    means = [block.mean() for block in np.array_split(np.asarray(values), min(8, len(values)))]
    return float(np.std(means, ddof=1) / np.sqrt(len(means)) / np.mean(means))


def _do_nothing() -> None:
    pass
