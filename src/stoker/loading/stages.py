"""Names for the stages of making a batch. They cost next to nothing unless someone is watching."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_Watcher = Callable[[str], AbstractContextManager[Any]]
_NOTHING = nullcontext()
_watcher: _Watcher | None = None


def stage(name: str) -> AbstractContextManager[Any]:
    """A context that counts its time as this stage of making a batch."""
    return _watcher(name) if _watcher else _NOTHING


def traced() -> AbstractContextManager[None]:
    """While this lasts, PyTorch's profiler sees each stage, as `loader/<name>`."""
    return _watching(lambda name: torch.profiler.record_function(f"loader/{name}"))


@contextmanager
def timed() -> Iterator[dict[str, float]]:
    """The seconds that this thread spends in each stage, apart from the stages inside it."""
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
