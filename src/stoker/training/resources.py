"""Watch memory and the GPU from a thread of their own, so that no step has to."""

import statistics
import threading
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

import psutil
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.console import log, size

COST_SHARE = 0.005  # Of one core. The watcher sleeps for as long as it takes to stay below it.
GROWTH_BYTES, GROWTH_SHARE = 200_000_000, 0.1


def tree_memory(process: psutil.Process) -> tuple[int, int]:
    """The bytes of a process and its children, shared pages once; and the same without files."""
    total = mapped = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.Error, OSError):  # A worker may end at any moment.
            plain = member.memory_info()
            member_bytes = plain.rss
            with suppress(psutil.AccessDenied, OSError):
                full = member.memory_full_info()
                # Only Linux shares pages out. Elsewhere the main process answers for them.
                member_bytes = getattr(full, "pss", plain.rss if member is process else full.uss)
            total, mapped = total + member_bytes, max(mapped, getattr(plain, "shared", 0))
    return total, total - mapped


def steady_growth(samples: list[int]) -> int:
    """How much memory rose, if it rose throughout. The first fifth is for caches to fill."""
    fifth = len(samples) // 5
    if fifth < 3:
        return 0
    levels = [statistics.median(samples[n * fifth : (n + 1) * fifth]) for n in range(1, 5)]
    rise = levels[-1] - levels[0]
    throughout = all(after - before > rise / 10 for before, after in pairwise(levels))
    return int(rise) if throughout and rise > max(GROWTH_BYTES, GROWTH_SHARE * levels[0]) else 0


class ResourceMonitor(Callback):
    """Notes the peak memory and the GPU's utilisation, and warns if memory keeps growing."""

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
        if self._thread is None:  # After the first step, so that start-up is no idle GPU.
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
                with suppress(Exception):  # The driver does not tell on MIG, or in some VMs.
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
