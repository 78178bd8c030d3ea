"""What every worker does, be it the calling thread, another thread or a process."""

import ctypes
import pickle
import random
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from stoker.errors import UserError, imported
from stoker.loading.plan import Step

STATUS_BYTES = 2048
_thread = threading.local()
_spare: list[np.random.MT19937] = []


class Fetcher(Protocol):
    """Turns rows and a seed into a batch."""

    @property
    def suits_threads(self) -> bool:
        """False if it draws from global random generators or is mostly Python code."""

    def __call__(self, rows: np.ndarray, seed: int) -> Any: ...


@dataclass
class Failed:
    """Takes the place of a batch that could not be made, so that the later batches still come."""

    error: Exception


def raising(outcomes: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Yield an engine's batches, and raise the error of the first batch that failed."""
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                raise outcome.error
            yield outcome


def working_on(sample: str) -> None:
    """Note the sample in hand, so that an error, a hang or a kill can be traced to it."""
    status_buffer = getattr(_thread, "status_buffer", None)
    if status_buffer is not None:
        status_buffer.value = sample.encode(errors="backslashreplace")[-STATUS_BYTES:]


def read_status(status_buffer: Any) -> str:
    """The sample that a worker last said it was working on."""
    return status_buffer.value.decode(errors="replace")


def fetch(fetcher: Fetcher, step: Step, status_buffer: Any, *, seeds_globals: bool = True) -> Any:
    """Make one batch. `status_buffer` is a ctypes character array that the engine can read."""
    _thread.status_buffer = status_buffer
    try:
        # Only the fetcher of `Samples` is ever asked to prepare a batch.
        options = {"prepare": True} if step.prepare else {}
        if fetcher.suits_threads or not seeds_globals:
            return fetcher(step.rows, step.seed, **options)
        with seeded_globals(step.seed):
            return fetcher(step.rows, step.seed, **options)
    except Exception as error:
        if status_buffer.value and not isinstance(error, UserError):
            error.add_note(f"This happened while loading {read_status(status_buffer)}")
        raise
    finally:
        status_buffer.value = b""
        _thread.status_buffer = None


def fetch_here(fetcher: Fetcher, rows: np.ndarray, seed: int = 0) -> Any:
    """Make one batch in the calling thread, outside any loader."""
    return fetch(fetcher, Step(rows, seed), ctypes.create_string_buffer(STATUS_BYTES))


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for one batch, then put them back, so dropout is not shifted."""
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    # Swapping NumPy's bit generator takes a hundredth of the time of copying its state.
    numpys, spare = get_bit_generator(), _spare.pop() if _spare else np.random.MT19937()
    set_bit_generator(spare)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        set_bit_generator(numpys)
        _spare.append(spare)
        torch.set_rng_state(torch_state)


def global_states() -> list[bytes]:
    """Return the states of the global generators of Python, NumPy and torch, for comparing."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return [pickle.dumps(state) for state in states]


def limit_opencv_threads() -> None:
    """The workers are the parallelism. OpenCV's own pool would only fight them for the cores."""
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def find_init_fn(name: str | Callable[[int], object] | None) -> Callable[[int], object]:
    """The function that `loader.worker_init_fn` names."""
    if not isinstance(name, str):
        return name or (lambda worker: None)
    try:
        return imported(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"loader.worker_init_fn={name} cannot be imported: {error}. "
            "Name a top-level function, as in my_module.my_function."
        ) from error


class LoaderTimeout(TimeoutError, RuntimeError):
    """torch's own loader raises a RuntimeError for this."""


def timed_out(seconds: float, status_buffers: list[Any]) -> TimeoutError:
    """The error for a batch that did not come, with what the workers were loading."""
    samples = ", ".join(
        read_status(status_buffer) for status_buffer in status_buffers if status_buffer.value
    )
    busy = f" The workers were loading: {samples}." if samples else ""
    return LoaderTimeout(
        f"No batch came within loader.timeout={seconds:g} seconds.{busy} "
        "Check the storage, or raise the timeout (0 waits for ever)."
    )
