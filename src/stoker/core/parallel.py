"""Run work on several threads, and record what each thread is working on."""

import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from stoker.core.console import progress_bar
from stoker.core.host import spread_over_node

_Watcher = Callable[[str], AbstractContextManager[Any]]
_NOTHING = nullcontext()
_watcher: _Watcher | None = None

STATUS_BYTES = 2048
this_thread = threading.local()


def in_parallel(
    make: Callable[[int], Any],
    count: int,
    *,
    threads: int,
    chunk: int,
    label: str,
    on_end: Callable[[], object] = lambda: None,
) -> Iterator[Any]:
    """Yield `make(0)` to `make(count - 1)` in order, computed on threads with a progress bar.

    At most two chunks of results for each thread are pending at once. `on_end` is called before the
    threads are joined, even after an error or Ctrl-C.
    """
    pending: deque[Future[list[Any]]] = deque()
    starts = deque(range(0, count, chunk))

    def make_chunk(start: int) -> list[Any]:
        return [make(row) for row in range(start, min(start + chunk, count))]

    pool = ThreadPoolExecutor(threads, initializer=spread_over_node)
    with pool, progress_bar(label, count) as bar, ExitStack() as ending:
        ending.callback(on_end)
        while starts or pending:
            while starts and len(pending) < 2 * threads:
                pending.append(pool.submit(make_chunk, starts.popleft()))
            results = pending.popleft().result()
            bar.update(len(results))
            yield from results


def stage(name: str) -> AbstractContextManager[Any]:
    """Return a context manager that attributes its time to a named stage of making a batch."""
    return _watcher(name) if _watcher else _NOTHING


def traced() -> AbstractContextManager[None]:
    """Return a context manager in which PyTorch's profiler records stages as `loader/<name>`."""
    return _watching(lambda name: torch.profiler.record_function(f"loader/{name}"))


@contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Yield a dict of the seconds that this thread spends in each stage, without nested stages."""
    totals: dict[str, float] = defaultdict(float)
    inside: list[str] = []
    thread = threading.current_thread()

    @contextmanager
    def watch(name: str) -> Iterator[None]:
        inside.append(name)
        started = time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - started
            totals[inside.pop()] += seconds
            if inside:
                totals[inside[-1]] -= seconds

    with _watching(lambda name: watch(name) if threading.current_thread() is thread else _NOTHING):
        yield totals


@contextmanager
def _watching(watcher: _Watcher) -> Iterator[None]:
    global _watcher
    before, _watcher = _watcher, watcher
    try:
        yield
    finally:
        _watcher = before


def working_on(sample: str) -> None:
    """Record the current sample, so that an error, a hang or a kill can be traced to it."""
    status_buffer = getattr(this_thread, "status_buffer", None)
    if status_buffer is not None:
        status_buffer.value = sample.encode(errors="backslashreplace")[-STATUS_BYTES:]


def read_status(status_buffer: Any) -> str:
    """Return the name of the sample that a worker last recorded with `working_on`."""
    return status_buffer.value.decode(errors="replace")


def limit_opencv_threads() -> None:
    """Turn off OpenCV's thread pool, which would compete with the workers for the cores."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
