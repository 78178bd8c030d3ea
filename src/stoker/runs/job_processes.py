"""Start a process for each job of a sweep, without waiting for torch's import every time.

On Linux, the sweep imports the libraries once and forks. On other systems, fork is missing or
unsafe. There, several interpreters do their imports in parallel while no job runs, and then each
waits for a job.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from stoker.core.host import PROCESS_RAM, detect_host
from stoker.core.patches import run_exit_handlers
from stoker.runs.children import PARENT, end_child, end_with_parent, start_child, supervise
from stoker.runs.roles import import_for_jobs, run_role

MOST_WAITING = 4


class JobProcesses:
    """A launcher that runs each job in a fresh process."""

    def __init__(self) -> None:
        # Once torch has been used, it may have threads or a GPU context, and neither survives a
        # fork.
        self._may_fork = sys.platform == "linux" and "torch" not in sys.modules
        self._waiting: list[psutil.Popen] = []

    def run(self, arguments: Sequence[str | Path], jobs_left: int) -> int:
        """Run one job, and return its exit status as `supervise` does."""
        words = [*map(str, arguments)]
        if self._may_fork:
            import_for_jobs()
            if threading.active_count() == 1:
                return supervise(_forked(words))
        self._waiting = [child for child in self._waiting if child.poll() is None]
        if not self._waiting:
            self._start_some(jobs_left)
        return supervise(self._woken(words))

    def close(self) -> None:
        while self._waiting:
            end_child(self._waiting.pop())

    def _start_some(self, wanted: int) -> None:
        host = detect_host()
        # Windows needs the most RAM for a process, so its figure is safe on any OS.
        fitting = host.spare_ram // (2 * PROCESS_RAM["Windows"])
        count = min(wanted, host.cores, fitting, MOST_WAITING)
        with tempfile.TemporaryDirectory() as folder:
            marks = [Path(folder, str(number)) for number in range(max(1, count))]
            for mark in marks:
                self._waiting.append(start_child([mark, "wait"], {}, stdin=subprocess.PIPE))
            for child, mark in zip(self._waiting, marks, strict=True):
                while not mark.exists() and child.poll() is None:
                    time.sleep(0.05)

    def _woken(self, words: list[str]) -> Iterator[psutil.Popen]:
        child = self._waiting.pop()
        # If the child has died, its exit status reports that.
        with suppress(OSError), child.stdin:
            child.stdin.write(json.dumps(words).encode())
        yield child


class _Fork(psutil.Process):
    """A forked process, with the part of the `Popen` interface that `supervise` needs."""

    def __init__(self, process: Any) -> None:
        super().__init__(process.pid)
        self.process = process

    def poll(self) -> int | None:
        return self.process.exitcode

    def wait(self, timeout: float | None = None) -> int:
        self.process.join(timeout)
        return self.process.exitcode


def _forked(words: list[str]) -> Iterator[Any]:
    process = multiprocessing.get_context("fork").Process(target=_as_new_process, args=[words])
    process.start()
    yield _Fork(process)


def _as_new_process(words: list[str]) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Use a new lock, so that a killed job cannot leave the sweep's tqdm lock held.
    tqdm.set_lock(threading.RLock())
    os.environ[PARENT] = str(os.getppid())
    end_with_parent()
    try:
        sys.exit(run_role(*words))
    finally:
        run_exit_handlers()
