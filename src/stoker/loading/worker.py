"""What a worker does: seed the generators, make one batch, and report what went wrong.

Each albumentations transform keeps its own generator, which every worker would inherit in the same
state. So the transforms inside a user's Dataset are found and seeded too.
"""

import ctypes
import gc
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker.core.errors import UserError, imported
from stoker.core.parallel import (
    STATUS_BYTES,
    read_status,
    stage,
    this_thread,
    working_on,
)
from stoker.loading.compiled_datasets import CompiledDataset, compiled_view
from stoker.loading.plan import Step
from stoker.samples.batch import Fetcher

# The worker writes the name of the sample that it is loading into this buffer.
StatusBuffer = ctypes.Array[ctypes.c_char]

_spare: list[np.random.MT19937] = []

# The limits of the search for transforms: the parts of one object, and the objects in total. Longer
# lists usually contain samples.
MAX_PARTS, MAX_OBJECTS = 1000, 200_000
_LIBRARIES = {*sys.stdlib_module_names, "albumentations", "numpy", "pandas", "torch"}


@dataclass
class Failed:
    """A placeholder for a batch that raised an error, so that later batches can still follow."""

    error: Exception


def raising(outcomes: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Yield an executor's batches, and raise the error of the first batch that failed."""
    with closing(outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                raise outcome.error
            yield outcome


def fetch(
    fetcher: Fetcher, step: Step, status_buffer: StatusBuffer, *, seeds_globals: bool = True
) -> Any:
    """Make one batch. The worker writes the sample that it is loading into `status_buffer`.

    The executor reads that buffer after a crash or a timeout.
    """
    this_thread.status_buffer = status_buffer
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
        this_thread.status_buffer = None


def fetch_here(fetcher: Fetcher, rows: np.ndarray, seed: int = 0) -> Any:
    """Make one batch in the calling thread, outside any loader."""
    return fetch(fetcher, Step(rows, seed), ctypes.create_string_buffer(STATUS_BYTES))


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators for one batch, and restore them so that dropout is unaffected."""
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


def find_init_fn(name: str | Callable[[int], object] | None) -> Callable[[int], object]:
    """Import and return the function that `loader.worker_init_fn` names."""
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
    """A timeout that is also a `RuntimeError`, which is what torch's DataLoader raises."""


def timed_out(seconds: float, status_buffers: list[StatusBuffer]) -> TimeoutError:
    """Return the error for a batch that timed out, which lists what the workers were loading."""
    samples = ", ".join(
        read_status(status_buffer) for status_buffer in status_buffers if status_buffer.value
    )
    busy = f" The workers were loading: {samples}." if samples else ""
    return LoaderTimeout(
        f"No batch came within loader.timeout={seconds:g} seconds.{busy} "
        "Check the storage, or raise the timeout (0 waits for ever)."
    )


def albumentations_in(owner: Any) -> list[Any]:
    """Return the outermost albumentations transforms that `owner` can reach."""
    if not (library := sys.modules.get("albumentations")):
        return []
    return reachable_from(owner, (library.BaseCompose, library.BasicTransform))


def reachable_from(owner: Any, kinds: tuple[type, ...]) -> list[Any]:
    """Return the objects of these classes that `owner` can reach, and run none of its code."""
    found, seen, waiting = [], {id(owner): owner}, deque([owner])
    while waiting and len(seen) < MAX_OBJECTS:
        value = waiting.popleft()
        if issubclass(type(value), kinds):
            found.append(value)
            continue
        if type(value).__module__.startswith("albumentations."):
            continue
        for part in islice(_parts(value), MAX_PARTS):
            if id(part) not in seen and type(part) not in (str, bytes, int, float):
                seen[id(part)] = part
                waiting.append(part)
    return found


def seed_transforms(transforms: list[Any], seed: int) -> None:
    """Seed each of these albumentations transforms for one batch."""
    # The transforms share one generator, so they are not correlated, whatever their order.
    if transforms:
        rng = np.random.default_rng(seed)
        python_rng = random.Random(int(rng.integers(2**63)))
        for transform in transforms:
            transform.set_random_state(rng, python_rng)


def _parts(value: Any) -> Iterable[Any]:
    """Return the objects that an instance contains, a class defines, or a function refers to."""
    kind = type(value)
    # In a module, look only at transforms such as `config.train_transform`.
    if issubclass(kind, ModuleType):
        return [part for part in vars(value).values() if hasattr(type(part), "set_random_state")]
    if not issubclass(kind, type | FunctionType):
        # These are items, attributes, and the arguments of a partial.
        return gc.get_referents(value)
    if str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES:
        return ()
    if kind is FunctionType:
        named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]
    return [*vars(value).values(), *value.__bases__]


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if hasattr(constant, "co_names"))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


@dataclass
class DatasetFetcher:
    """Makes batches of a map-style Dataset. Sample `i` of a split is `dataset[items[i]]`.

    If `items` is None, a step contains a sampler's keys: a list of keys, or a single key if
    `is_batched` is False.
    """

    dataset: Any
    items: np.ndarray | None
    collate: Callable[[Any], Any]
    is_batched: bool = True
    # Whether the transforms of torchvision's own Datasets are compiled.
    compiles: bool = True

    def __post_init__(self) -> None:
        self._has_run = False
        # The ids of the transforms whose seeds a worker_init_fn has set.
        self._reseeded: set[int] = set()

    @cached_property
    def suits_threads(self) -> bool:
        says_so = getattr(self.dataset, "suits_threads", False)
        if isinstance(self._view, CompiledDataset):
            return self._view.suits_threads and self.collate is default_collate
        return self._is_tensors or (says_so and not self._transforms)

    def refresh(self) -> None:
        """Inspect the Dataset again, because its transform or its samples may have changed."""
        for name in ("_view", "suits_threads"):
            vars(self).pop(name, None)

    @cached_property
    def _view(self) -> Any:
        return compiled_view(self.dataset) if self.compiles and self.is_batched else self.dataset

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached attributes are left out, so that a worker finds the transforms in its own copy.
        return type(self), (self.dataset, self.items, self.collate, self.is_batched, self.compiles)

    def transform_generators(self) -> dict[int, Any]:
        """Return the generator of each albumentations transform, under the transform's id."""
        return {id(transform): transform.random_generator for transform in self._transforms}

    def leave_reseeded_transforms(self, earlier: dict[int, Any]) -> None:
        """Stop seeding the transforms whose generators have been replaced since `earlier`."""
        now = self.transform_generators()
        self._reseeded = {key for key, generator in earlier.items() if now[key] is not generator}

    @cached_property
    def _transforms(self) -> list[Any]:
        return albumentations_in([self.dataset, self.collate])

    @cached_property
    def _is_tensors(self) -> bool:
        """True if a batch can be made by indexing each tensor of a `TensorDataset`."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or self.collate is not default_collate:
            return False
        return self.is_batched and all(
            type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
            for tensor in dataset.tensors
        )

    def __call__(self, rows: Any, seed: int) -> Any:
        items = rows if self.items is None else self.items[rows].tolist()
        if self._is_tensors and all(type(item) is int for item in items):
            return self._gathered(items)
        if isinstance(self._view, CompiledDataset) and len(items):
            return self._view.batch(items, seed, self.collate)
        batch = self._read(items, seed)
        if not self._has_run:
            # A Dataset may create its transforms on first use. The batch is then made again.
            self._has_run, known = True, {*map(id, self._transforms)}
            vars(self).pop("_transforms", None)
            if {*map(id, self._transforms)} - known:
                batch = self._read(items, seed)
        return batch

    def _gathered(self, items: list[Any]) -> list[torch.Tensor]:
        dataset: Any = self.dataset
        while type(dataset) is Subset:
            items = [int(dataset.indices[item]) for item in items]
            dataset = dataset.dataset
        with stage("read"):
            index = torch.from_numpy(np.array(items))
            return [tensor[index].contiguous() for tensor in dataset.tensors]

    def _read(self, items: Any, seed: int) -> Any:
        name = type(self.dataset).__name__
        seed_transforms([each for each in self._transforms if id(each) not in self._reseeded], seed)
        with stage("read"):
            if not self.is_batched:
                working_on(f"item {items} of {name}")
                samples = self.dataset[items]
            elif getattr(self._view, "__getitems__", None):
                working_on(f"items {items} of {name}")
                samples = self._view.__getitems__(items)
            else:
                samples = []
                for item in items:
                    working_on(f"item {item} of {name}")
                    samples.append(self._view[item])
        with stage("collate"):
            working_on(f"the batch of items {items} of {name}")
            return self.collate(samples)
