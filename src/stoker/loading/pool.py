"""The worker pool: the settings, the fetchers and the executor that all of a run's splits share."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol

from stoker.cache.cache import Cache
from stoker.core.console import log
from stoker.core.errors import SampleError, UserError, imported
from stoker.core.spawning import is_guarded, pickled_size
from stoker.loading.compiled_datasets import innermost, is_torchvisions
from stoker.loading.context import Context
from stoker.loading.known_datasets import CachedDataset
from stoker.loading.plan import Step
from stoker.loading.processes import ProcessExecutor
from stoker.loading.settings import LoaderRequest, has_room_for_floats, resolve
from stoker.loading.threads import (
    InlineExecutor,
    ResidentExecutor,
    ThreadExecutor,
    why_not_resident,
)
from stoker.loading.worker import DatasetFetcher, Failed
from stoker.samples.batch import Fetcher, SampleFetcher
from stoker.samples.field import Workload
from stoker.samples.samples import Samples

# A photo of 224 x 224 pixels in float32, which stands in for a sample of unknown size.
_USUAL_SAMPLE_BYTES = 600_000


class Executor(Protocol):
    """The interface of an executor, which decides where a fetcher runs but not what it returns."""

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        """Yield the batch of each step, or `Failed` for a step that raised an error.

        Workers start when the first batch is requested. `worker_seed` is the base seed of worker
        processes.
        """

    def explain(self, error: BaseException) -> None:
        """Add a note to an error that says what the workers were doing."""

    def close(self) -> None:
        """Stop the workers. A later `run` starts new workers."""


@dataclass(eq=False)
class WorkerPool:
    """Turns the steps of any of its splits into batches. A data module stores it as `loaders`."""

    fetchers: Mapping[str, Fetcher]
    context: Context
    workload: Workload
    # Empty for a user's Dataset outside a run.
    splits: Mapping[str, Samples] = field(default_factory=dict)
    in_order: bool = True
    # True if Stoker chose the workers, and the user asked for none. If the workers then fail, the
    # calling thread takes over, so that a script which ran without workers still runs.
    may_fall_back: bool = False
    # Called with the error of an unreadable sample. It may raise a more detailed error.
    on_sample_error: Callable[[SampleError], None] | None = None

    def __post_init__(self) -> None:
        self._executor: Executor | None = None
        self.use(self.context.loader)

    @classmethod
    def for_samples(
        cls,
        splits: Mapping[str, Samples],
        context: Context,
        cache: Cache | None = None,
        **options: Any,
    ) -> "WorkerPool":
        """Return a pool in which the split `train` is augmented, and no other split is."""
        splits = {name: samples.for_training(name == "train") for name, samples in splits.items()}
        fetchers = {name: samples.fetcher() for name, samples in splits.items()}
        first = splits["train"] if "train" in splits else next(iter(splits.values()))
        workload = replace(
            first.workload(context.loader.batch_size, context.host),
            suits_threads=all(fetcher.suits_threads for fetcher in fetchers.values()),
            is_resident=cache is not None and _fits_on_device(fetchers, cache, context),
        )
        return cls(fetchers, context, workload, splits, **options)

    @classmethod
    def for_dataset(
        cls, fetcher: DatasetFetcher, context: Context, has_preset: bool, in_order: bool
    ) -> "WorkerPool":
        """Return a pool for a Dataset. Workers are chosen automatically only if that is safe."""
        request, is_chosen = context.loader, context.loader.num_workers == "auto"
        batch_bytes = request.batch_size * _sample_bytes(fetcher.dataset) if is_chosen else 0
        workload = Workload(fetcher.suits_threads, batch_bytes)
        if not (has_preset or is_safe_in_workers(fetcher.dataset)):
            why = "the Dataset's class is unknown, so pass num_workers or a preset to get workers"
            workload = replace(workload, why_no_workers=why)
            context = replace(
                context, loader=replace(request, pin_memory=request.pin_memory is True)
            )
        return cls({"": fetcher}, context, workload, in_order=in_order, may_fall_back=is_chosen)

    def use(self, request: LoaderRequest) -> None:
        """Switch to other loader settings. The batches stay the same."""
        self.close()
        self.request, host = request, self.context.host
        settings = resolve(request, host, self.workload)
        self._falls_back = self.may_fall_back and bool(settings.start_method)
        self._knows_processes_start = False
        # The calling thread can take over only if it knows which steps are left.
        self.settings = replace(settings, in_order=self.in_order or self._falls_back)
        # A GPU is faster at normalising, and floats may not fit into shared memory.
        self.can_prepare = (
            self.context.device.type == "cpu"
            and all(isinstance(fetcher, SampleFetcher) for fetcher in self.fetchers.values())
            and has_room_for_floats(settings, host, self.workload)
        )
        self._executor = self._make_executor()

    def refresh(self) -> None:
        """Inspect each Dataset again before a pass, and stop using threads if they are unsafe."""
        fetchers = [each for each in self.fetchers.values() if isinstance(each, DatasetFetcher)]
        for fetcher in fetchers:
            fetcher.refresh()
        if self.workload.suits_threads and not all(each.suits_threads for each in fetchers):
            self.workload = replace(self.workload, suits_threads=False)
            self.use(self.request)

    def with_settings(self, **settings: Any) -> "WorkerPool":
        """Return another pool for the same data, in which these `loader.*` keys differ."""
        context = replace(self.context, loader=replace(self.request, **settings))
        return replace(self, context=context, may_fall_back=False)

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        """Yield the batch of each step, or `Failed` for a step that raised an error."""
        if self._falls_back and not self._knows_processes_start:
            if cause := self._why_no_process():
                self._stop_using_workers(cause)
            self._knows_processes_start = True
        if self._falls_back:
            steps = yield from self._until_a_worker_fails(split, steps, worker_seed)
        self._executor = self._executor or self._make_executor()
        yield from self._executor.run(split, steps, worker_seed)

    def close(self, error: BaseException | None = None) -> None:
        """Stop the workers. If `error` is given, add a note to it about what they were doing."""
        if self._executor:
            if error:
                self._executor.explain(error)
            self._executor.close()

    def __getstate__(self) -> dict[str, Any]:
        # A copy starts its own workers.
        return vars(self) | {"_executor": None}

    def _make_executor(self) -> Executor:
        if self.request.backend:
            return imported(self.request.backend)(self)
        if self.workload.is_resident:
            return ResidentExecutor(self.fetchers, self.context.device)
        if not self.settings.num_workers:
            return InlineExecutor(self.fetchers, self.settings)
        kind = ThreadExecutor if self.settings.engine == "threads" else ProcessExecutor
        return kind(self.fetchers, self.settings)

    def _why_no_process(self) -> str | None:
        if self.context.host.in_a_daemon:
            return "this is a daemon process, which may start no others"
        if self.settings.start_method != "fork":
            if not is_guarded():
                return 'the script has no `if __name__ == "__main__":`, which a new process needs'
            try:
                pickled_size(self.fetchers)
            except UserError as error:
                return str(error).partition(". ")[0]
        return None

    def _until_a_worker_fails(
        self, split: str, steps: Iterator[Step], worker_seed: int | None
    ) -> Generator[Any, None, Iterator[Step]]:
        """Yield the workers' batches, and return the steps that are left after a failure."""
        handed_out: deque[Step] = deque()

        def noted() -> Iterator[Step]:
            for step in steps:
                handed_out.append(step)
                yield step

        self._executor = self._executor or self._make_executor()
        with closing(self._executor.run(split, noted(), worker_seed)) as batches:
            while True:
                try:
                    batch = next(batches)
                except StopIteration:
                    return iter(())
                except Exception as error:
                    batch = Failed(error)
                if isinstance(batch, Failed):
                    break
                handed_out.popleft()
                yield batch
        # If the Dataset caused the error, the calling thread hits the same error and raises it.
        log.debug("A worker failed.", exc_info=batch.error)
        self._stop_using_workers(f"a worker failed with {type(batch.error).__name__}")
        return chain(handed_out, steps)

    def _stop_using_workers(self, cause: str) -> None:
        self.workload = replace(self.workload, why_no_workers=cause)
        self.use(self.request)


def is_safe_in_workers(dataset: Any) -> bool:
    """Return True if a Dataset is known to have no open file or state that workers can corrupt."""
    return all(
        is_torchvisions(part)
        or isinstance(part, CachedDataset | Samples)
        or getattr(part, "suits_threads", False)
        for part in innermost(dataset)
    )


def _sample_bytes(dataset: Any) -> int:
    """Estimate the size of a transformed sample without reading one."""
    first = next(innermost(dataset))
    if isinstance(first, CachedDataset):
        return first.entry.nbytes // len(first) * (4 if first.transform else 1)
    # The CIFAR and MNIST families keep their pixels in `data`.
    shape = getattr(getattr(first, "data", None), "shape", None) if is_torchvisions(first) else None
    return 4 * math.prod(shape[1:]) if shape else _USUAL_SAMPLE_BYTES


def _fits_on_device(fetchers: Mapping[str, Fetcher], cache: Cache, context: Context) -> bool:
    if cache.mode != "device":
        return False
    cause: str | None = "this loader reads the files itself. Pass loader=auto."
    if not context.loader.backend:
        cause = why_not_resident(fetchers, context.device, context.host)
    if cause:
        log.warning(f"data.cache=device cannot be used, so it is `disk` instead: {cause}")
        cache.mode = "disk"
    return not cause
