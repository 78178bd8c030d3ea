"""What every worker does, be it the calling thread, another thread or a process."""

import ctypes
import pkgutil
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch

from stoker.errors import UserError
from stoker.loading.plan import Step

NOTEPAD_BYTES = 2048
_thread = threading.local()


class Fetcher(Protocol):
    """Turns rows and a seed into a batch."""

    @property
    def suits_threads(self) -> bool:
        """False if it draws from global random generators or is mostly Python code."""

    def __call__(self, rows: np.ndarray, seed: int) -> Any: ...


def working_on(sample: str) -> None:
    """Note the sample in hand, so that an error, a hang or a kill can be traced to it."""
    notepad = getattr(_thread, "notepad", None)
    if notepad is not None:
        notepad.value = sample.encode(errors="backslashreplace")[-NOTEPAD_BYTES:]


def read_note(notepad: Any) -> str:
    return notepad.value.decode(errors="replace")


def fetch(fetcher: Fetcher, step: Step, notepad: Any, *, owns_globals: bool = True) -> Any:
    """Make one batch. `notepad` is a ctypes character array that the engine can read."""
    _thread.notepad = notepad
    seeded = owns_globals and not fetcher.suits_threads
    try:
        with seeded_globals(step.seed) if seeded else nullcontext():
            return fetcher(step.rows, step.seed)
    except Exception as error:
        if notepad.value and not isinstance(error, UserError):
            error.add_note(f"This happened while loading {read_note(notepad)}")
        raise
    finally:
        notepad.value = b""
        _thread.notepad = None


def fetch_here(fetcher: Fetcher, rows: np.ndarray, seed: int = 0) -> Any:
    """Make one batch in the calling thread, outside any loader."""
    return fetch(fetcher, Step(rows, seed), ctypes.create_string_buffer(NOTEPAD_BYTES))


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for one batch, then put them back, so dropout is not shifted."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def limit_opencv_threads() -> None:
    """The workers are the parallelism. OpenCV's own pool would only fight them for the cores."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def find_init_fn(name: str | None) -> Callable[[int], object]:
    """The function that `loader.worker_init_fn` names."""
    if name is None:
        return lambda worker: None
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"loader.worker_init_fn={name} cannot be imported: {error}. "
            "Name a top-level function, as in my_module.my_function."
        ) from error


def timed_out(seconds: float, notepads: list[Any]) -> TimeoutError:
    samples = ", ".join(read_note(notepad) for notepad in notepads if notepad.value)
    busy = f" The workers were loading: {samples}." if samples else ""
    return TimeoutError(
        f"No batch came within loader.timeout={seconds:g} seconds.{busy} "
        "Check the storage, or raise the timeout (0 waits for ever)."
    )
