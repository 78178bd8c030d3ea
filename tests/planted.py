"""Fetchers and transforms that tests send to workers. Spawned workers import this file."""

import atexit
import os
import random
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from stoker.core.parallel import working_on
from stoker.images import Crop


@dataclass
class Probe:
    """Reports on the worker that runs it, and can fail at one row."""

    suits_threads: bool = True
    fault: str | None = None
    extra: object = None

    def __call__(self, rows, seed):
        for row in rows:
            working_on(f"sample-{row}.jpg")
            if row == 5 and self.fault == "raise":
                raise ZeroDivisionError("planted")
            if row == 5 and self.fault == "die":
                os._exit(9)
            if row == 5 and self.fault == "hang":
                self.extra.wait() if self.extra else time.sleep(600)
        return {
            "rows": rows.tolist(),
            "worker": (os.getpid(), threading.get_ident()),
            "threads": (torch.get_num_threads(), cv2.getNumThreads()),
            "draws": (random.random(), np.random.rand(), torch.rand(()).item()),
        }


@dataclass(frozen=True)
class ListModules(Crop):
    """A crop that writes down which packages its process has imported."""

    def boxes(self, shapes, rng):
        names = {name.partition(".")[0] for name in sys.modules}
        Path(f"modules-{os.getpid()}").write_text(" ".join(names), encoding="utf-8")
        return np.hstack([np.zeros_like(shapes), shapes])


def note_worker(number):
    Path(f"worker-{number}").touch()


def broken_init(number):
    raise ZeroDivisionError("planted in init")


def stop_at(batches, number=signal.SIGINT, rank=0):
    """A callback that sends its own process a signal once so many batches have been trained on."""
    from lightning.pytorch.callbacks import LambdaCallback

    def check(trainer, *others):
        if trainer.fit_loop.total_batch_idx + 1 == batches and trainer.global_rank == rank:
            signal.raise_signal(number)

    return LambdaCallback(on_train_batch_start=check)


def fail_on_rank(rank):
    from lightning.pytorch.callbacks import LambdaCallback

    return LambdaCallback(on_before_backward=lambda trainer, *_: 1 / (trainer.global_rank != rank))


def hang_at_exit():
    """As NCCL's process group does when Lightning destroys it while other ranks still wait."""
    from lightning.pytorch.callbacks import LambdaCallback

    return LambdaCallback(on_train_start=lambda *_: atexit.register(time.sleep, 3600))


def note_cores():
    """Writes down which cores a thread that builds a cache may use, and how many such there are."""
    from lightning.pytorch.callbacks import LambdaCallback

    from stoker.core.host import node_cores
    from stoker.core.parallel import in_parallel

    [cpus] = in_parallel(os.sched_getaffinity, 1, threads=1, chunk=1, label="")
    text = f"{sorted(os.sched_getaffinity(0))} {sorted(cpus)} {node_cores()}"
    Path(f"cores-{os.environ['RANK']}").write_text(text, encoding="ascii")
    return LambdaCallback()
