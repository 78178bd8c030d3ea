"""`stoker.DataLoader`, the one class that iterates over batches.

It needs neither Hydra nor Lightning.
"""

import inspect
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import count
from multiprocessing import get_start_method
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from stoker.core.errors import SampleError, UserError
from stoker.core.host import detect_host
from stoker.core.patches import index_sampler, is_being_rebuilt_by_lightning
from stoker.images.augment import Augment
from stoker.images.compile import tell_python_steps
from stoker.loading import samplers
from stoker.loading.compiled_datasets import python_steps_in
from stoker.loading.context import Context
from stoker.loading.dataset_samples import classes_of
from stoker.loading.plan import Batches, Order, Sampler, Schedule, Sequential, Step
from stoker.loading.pool import WorkerPool, is_safe_in_workers
from stoker.loading.samplers import InOrder, KnowsEpoch, PlanSampler, SamplerPlan, Shuffled
from stoker.loading.served import PassOptions, Served, plan_for
from stoker.loading.settings import LoaderRequest, Settings, preset_named
from stoker.loading.worker import DatasetFetcher, Failed
from stoker.samples.batch import pin, samples_in, to_device
from stoker.samples.samples import Samples
from stoker.upgrade import LOADER_STATE_VERSION, upgraded_loader_state

Device = str | torch.device | None
Sample = TypeVar("Sample", covariant=True)


class _LeftOut(int):
    """The default of a setting that Stoker chooses for the machine. Other libraries see it as 0."""

    def __repr__(self) -> str:
        return "auto"


AUTO: Any = _LeftOut()


class _Position(NamedTuple):
    """A position in the sequence of a loader's batches."""

    epoch: int = 0
    step: int = 0
    # The random generators' states at the start of the epoch, which reproduce the epoch's order.
    generators: dict[str, Any] | None = None
    # The indices of each batch of the epoch, if the state lists them explicitly.
    listed: list[Any] | None = None


class DataLoader(torch_data.DataLoader[Sample]):
    """A drop-in replacement for `torch.utils.data.DataLoader`.

    It takes the same arguments as torch's loader and returns the same batches. Random transforms
    are seeded for each batch, so the batches do not depend on the number of workers. `state_dict`
    and `load_state_dict` resume in the middle of an epoch.

    For `Samples`, `cached` Datasets and torchvision's own Datasets, the worker and pinning settings
    that you leave out are chosen for the machine. `settings` shows the choice.

    Args:
        dataset: A map-style Dataset, `Samples`, or an `IterableDataset`.
        batch_size: The number of samples in a batch.
        shuffle: If True, the samples are shuffled in every epoch.
        sampler: A sampler of indices, as in torch.
        batch_sampler: A sampler of lists of indices, as in torch.
        num_workers: The number of worker threads or processes. With 0, the calling thread loads the
            data. A Dataset of your own class gets 0 unless you set this or `preset`.
        collate_fn: A function that merges a list of samples into a batch. `Samples` take none.
        pin_memory: If True, batches are copied into pinned memory.
        drop_last: If True, the last batch is dropped if it is incomplete.
        timeout: The number of seconds to wait for a batch from the workers. 0 means no limit.
        worker_init_fn: A function that each worker process calls with its id.
        multiprocessing_context: The start method of worker processes, as in torch.
        generator: The `torch.Generator` that shuffles the samples, as in torch.
        prefetch_factor: The number of batches that each worker prefetches.
        persistent_workers: If True, worker processes keep their copy of the Dataset between epochs.
            By default they see your changes to the Dataset at the start of each epoch.
        pin_memory_device: Accepted for compatibility with torch.
        in_order: If False, a finished batch may be returned before an earlier, slower batch.
        augment: The augmentation for the images of `Samples`: a name such as "imagenet", an
            `Augment`, or a `Compose` of torchvision or albumentations.
        seed: If set, the order and all augmentation depend only on this seed and the epoch.
        device: If set, batches are moved to this device.
        preset: The name of a loader preset, such as "windows_safe". With a preset, workers and
            pinning are chosen for a Dataset of any class.
        compile: If True, the transform of torchvision's own Datasets is compiled, as by
            `stoker.compile`. The loader reads `dataset.transform` again in each epoch.

    Example:
        >>> loader = stoker.DataLoader(dataset, batch_size=64, shuffle=True, seed=0)
        >>> for images, labels in loader:
        ...     loss = criterion(model(images), labels)
    """

    # For `image_loader` and `text_loader`: all the splits that the reader returned.
    data: Any
    # The number of samples in the latest batch, and that batch's `index` and seed if it has them.
    last_count = 0
    last_seed: tuple[Any, int | None] = None, None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = AUTO,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = AUTO,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = AUTO,
        pin_memory_device: str = "",
        in_order: bool = True,
        augment: Augment | str | Callable[..., Any] | None = None,
        seed: int | None = None,
        device: Device = None,
        preset: str | None = None,
        compile: bool = True,
    ) -> None:
        self.compile = compile
        self.augment, self.seed, self.device, self.preset = augment, seed, device, preset
        self._preferred = preset_named(preset) if preset else LoaderRequest()
        if sampler is None and batch_sampler is None and not isinstance(dataset, IterableDataset):
            sampler = Shuffled(dataset, generator, seed) if shuffle else InOrder(dataset)
            shuffle = False
        # The sampler that chooses the indices, even if a batch sampler wraps it.
        self._chooser: Any = (
            getattr(batch_sampler, "sampler", batch_sampler) if sampler is None else sampler
        )
        self.is_sharded_by_lightning = (
            isinstance(self._chooser, DistributedSampler)
            and not isinstance(self._chooser, PlanSampler)
            and is_being_rebuilt_by_lightning()
        )
        if self.is_sharded_by_lightning and seed is not None:
            cast(DistributedSampler, self._chooser).seed = samplers.order_seed(seed, 0)

        self._served = collate_fn if isinstance(collate_fn, Served) else None
        if isinstance(dataset, Samples) and not self._served:
            if batch_size is None and batch_sampler is None:
                raise UserError(
                    "batch_size=None does not work with Samples, whose fields make whole batches. "
                    "Pass a batch_size."
                )
            trains = augment is not None or drop_last or not _is_in_order(self._chooser)
            self._served = _served(dataset, augment, trains, collate_fn)
            if isinstance(sampler, Shuffled) and batch_size:
                sampler.lengths, sampler.batch_size = dataset.lengths(), batch_size
        elif augment is not None and not self._served:
            raise UserError("`augment` needs Samples that have an Image field. Leave it out.")

        # Lightning may have wrapped torch's constructor to record its arguments. Those differ from
        # this class's arguments, so the wrapper is bypassed.
        inspect.unwrap(torch_data.DataLoader.__init__)(
            self,
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            self._served or collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._own_pool: WorkerPool | None = None
        self._own_pool_settings: object = None
        # `_reached` is the position after the last batch that was returned, and `_next` is where a
        # new loop would start. The two differ during a loop.
        self._reached = self._next = _Position()
        self._sampler_epoch: int | None = None

    @classmethod
    def of_split(
        cls,
        pool: WorkerPool,
        split: str,
        sampler: Sampler | SamplerPlan,
        bucket: bool = False,
        **options: Any,
    ) -> "DataLoader[Any]":
        """Return a DataLoader for one split of a pool. Only the split `train` uses `sampler`.

        With `bucket`, samples of similar lengths share a batch. The `options` are `device`, the
        loader's `dataset` attribute, and the attributes of `Served`.
        """
        request, seed, trains = pool.request, pool.context.seed, split == "train"
        chosen = sampler if trains else Sequential()
        order = Order(chosen, request.batch_size, seed, trains, request.drop_last, bucket)
        samples, device = pool.splits[split], options.pop("device", None)
        return cls(
            options.pop("dataset", samples),
            batch_size=request.batch_size,
            sampler=PlanSampler(plan_for(samples, order)),
            collate_fn=Served(samples, split, pool, **options),
            drop_last=request.drop_last,
            seed=seed,
            device=device,
        )

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A label is an index into this list."""
        return classes_of(self._served.samples if self._served else self.dataset)

    @property
    def settings(self) -> Settings:
        """The kind and number of workers, the prefetching and the pinning, each with its reason."""
        return self.pool.settings

    @property
    def plan(self) -> Schedule:
        """The indices and the seed of each of this rank's batches."""
        if isinstance(self._chooser, PlanSampler):
            if samplers.is_distributed() and not (self._served and self._served.at_each_pass):
                self.shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
            return self._chooser.plan
        chooser = self._chooser
        is_padded = self.is_sharded_by_lightning and not chooser.shuffle and not chooser.drop_last
        return SamplerPlan(
            index_sampler(self),
            self.seed,
            self.generator,
            np.arange(len(self._served.samples)).__getitem__ if self._served else None,
            padded_by=chooser if is_padded and self.batch_sampler is not None else None,
            draws_seed_once=bool(self.persistent_workers),
        )

    @property
    def pool(self) -> WorkerPool:
        """The worker pool. It is rebuilt if an attribute such as `num_workers` has changed."""
        if self._served and self._served.pool:
            return self._served.pool
        numbers = [(value, value is AUTO) for value in (self.num_workers, self.pin_memory)]
        if (
            settings := [*numbers, self.collate_fn, self.worker_init_fn, self.compile]
        ) != self._own_pool_settings:
            self.close()
            self._own_pool, self._own_pool_settings = self._make_pool(), settings
            weakref.finalize(self, self._own_pool.close)
        assert self._own_pool
        return self._own_pool

    def shard(self, rank: int, ranks: int) -> None:
        """Make the loader return only this rank's shard of each step from now on."""
        plan = self._chooser.plan
        if ranks != plan.ranks:
            self._chooser.plan = plan = replace(plan, rank=rank, ranks=ranks)
            count = (
                len(self._served.samples) if self._served and self._served.split == "train" else -1
            )
            if count >= 0 and (count < ranks or not len(plan)):
                raise UserError(
                    f"{count} training samples are too few for {ranks} devices. Use fewer devices."
                )

    def __len__(self) -> int:
        if isinstance(self._chooser, PlanSampler):
            # A rank's shard of a small split may be empty, but Lightning refuses an empty loader.
            return max(1, len(self.plan))
        return super().__len__()

    def __iter__(self) -> "_Pass":  # type: ignore[override]
        if self.timeout and self.num_workers is not AUTO and not self.num_workers:
            # torch refuses a timeout without workers, so let torch raise its error.
            super().__iter__()
        return _Pass(self, self._outcomes(None))

    def one_pass(self, epoch: int, may_prepare: bool = False) -> "_Pass":
        """Iterate over the given epoch from its start, whichever epoch the Trainer has reached."""
        if hasattr(self._chooser, "set_epoch") and not isinstance(self._chooser, KnowsEpoch):
            self._chooser.set_epoch(epoch)
        return _Pass(self, self._outcomes(PassOptions((epoch, 0), may_prepare)))

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next loop. A loaded state is kept if it belongs to that epoch."""
        if hasattr(self._chooser, "set_epoch") and not isinstance(self._chooser, KnowsEpoch):
            self._chooser.set_epoch(epoch)
        self._reached = self._next = self._next if epoch == self._next.epoch else _Position(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, as tensors and plain values that `torch.save` can store."""
        position, has_plan = self._reached, isinstance(self._chooser, PlanSampler)
        # Lightning cannot tell every torch sampler that a new epoch has begun.
        if not has_plan and position.step in (0, self._length()):
            position = _Position(position.epoch + bool(position.step))
        if not has_plan and not position.generators:
            position = position._replace(generators=samplers.generator_states(self.generator))
        return {
            "format_version": LOADER_STATE_VERSION,
            **position._asdict(),
            "sampler_epoch": self._sampler_epoch,
            **self._fixed(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a position, so that the next loop starts with the first batch not yet returned.

        Args:
            state: The result of `state_dict`.

        Raises:
            UserError: If the seed, the batch size, the number of samples or another setting that
                decides the order differs from the saved one.
        """
        state = upgraded_loader_state(state, self)
        for name, value in self._fixed().items():
            if state.get(name, value) != value:
                raise UserError(
                    f"The loader's state was saved with {name}={state[name]}, but the loader now "
                    f"has {name}={value}, so its batches would contain other samples. Restore the "
                    "old value, or skip load_state_dict and start the epoch again with "
                    f"set_epoch({state['epoch']})."
                )
        self._reached = self._next = _Position(
            state["epoch"], state["step"], state["generators"], state["listed"]
        )
        self._sampler_epoch = state["sampler_epoch"]
        if self._sampler_epoch is not None and hasattr(self._chooser, "set_epoch"):
            self._chooser.set_epoch(self._sampler_epoch)

    def close(self) -> None:
        """Stop the workers. Another loop would start new workers."""
        if isinstance(self._chooser, PlanSampler):
            self._chooser.plan.close()
        if pool := self._own_pool or (self._served and self._served.pool):
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _outcomes(self, options: PassOptions | None) -> Generator[Any, None, None]:
        """Yield each batch, or `Failed` for a batch that raised an error.

        Nothing runs until the first batch is requested, because Lightning sets the epoch only then.
        """
        served = self._served
        at_each_pass = served and served.at_each_pass
        if options is None or not at_each_pass:
            usual = at_each_pass() if at_each_pass else PassOptions(may_prepare=True)
            options = usual._replace(position=options.position) if options else usual
        self._follow_sampler()
        start = _Position(*options.position) if options.position else self._next
        self._next = _Position(start.epoch + 1)
        is_replay = bool(start.step and start.generators)
        if self.generator and start.generators and start.generators["generator"] is not None:
            self.generator.set_state(start.generators["generator"].cpu())
        if not is_replay and not isinstance(self._chooser, PlanSampler):
            start = start._replace(generators=samplers.generator_states(self.generator))
        self._reached = start

        with closing(self._batches(start, options.may_prepare)) as batches:
            # A sampler shuffles when the first batch is requested.
            with (
                samplers.global_generators_at(start.generators or {})
                if is_replay
                else nullcontext()
            ):
                item = next(batches, None)
            for step in count(start.step + 1):
                if item is None:
                    break
                self.last_count, batch = item
                self._reached = _Position(start.epoch, step, start.generators, start.listed)
                yield self._finished(batch)
                item = next(batches, None)
        self._reached = self._next

    def _follow_sampler(self) -> None:
        """Move to the epoch that Lightning or the user has set on the sampler, if it changed."""
        told = getattr(self._chooser, "epoch", None)
        if isinstance(told, int) and told not in (self._sampler_epoch, self._next.epoch):
            self._next = _Position(told)
        if isinstance(self._chooser, KnowsEpoch):
            self._chooser.epoch = None
        else:
            self._sampler_epoch = told if isinstance(told, int) else None

    def _batches(self, start: _Position, may_prepare: bool) -> Batches:
        if isinstance(self.dataset, IterableDataset):
            # An IterableDataset has no indices to plan, so torch's own loop runs.
            return _outcomes_of(super().__iter__(), skip=start.step)
        plan, pool = self.plan, self.pool
        pool.refresh()
        if start.listed is not None:
            plan = replace(plan, batch_sampler=start.listed)  # type: ignore[type-var]
        if isinstance(self._chooser, Shuffled):
            self._chooser.next_epoch = start.epoch
        split = self._served.split if self._served else ""

        def run(steps: Iterator[Step], worker_seed: int | None) -> Generator[Any, None, None]:
            if may_prepare and pool.can_prepare:
                steps = (Step(step.rows, step.seed, prepare=True) for step in steps)
            return pool.run(split, steps, worker_seed)

        return plan.batches(run, start.epoch, start.step)

    def _finished(self, batch: Any) -> Any:
        served = self._served
        if isinstance(batch, Failed):
            return batch
        if served and served.at_each_pass:
            if isinstance(batch, dict):
                self.last_seed = batch.get("index"), getattr(batch, "seed", None)
            return batch
        if served:
            batch = served.with_index(batch)
        if self.device is not None:
            batch = to_device(batch, torch.device(self.device))
        if served:
            pool = self.pool
            batch = served.samples.prepare(
                batch, served.split == "train", bool(pool.request.backend)
            )
            # Preparing a batch on the CPU may have made new tensors.
            batch = pin(batch) if pool.settings.pin_memory else batch
        return batch

    def _make_pool(self) -> WorkerPool:
        context = self._context()
        if served := self._served:
            splits = {served.split: served.samples}
            return WorkerPool.for_samples(splits, context, in_order=self.in_order)
        fetcher = DatasetFetcher(
            self.dataset, None, self.collate_fn, self.batch_sampler is not None, self.compile
        )
        if self.compile:
            tell_python_steps(python_steps_in(self.dataset))
        return WorkerPool.for_dataset(fetcher, context, bool(self.preset), self.in_order)

    def _context(self) -> Context:
        """Convert torch's arguments to the `loader.*` keys of a run, and detect the host."""
        typed = {
            "num_workers": self.num_workers,
            "pin_memory": self.pin_memory,
            "persistent_workers": self.persistent_workers,
            "prefetch_factor": self.prefetch_factor,
            "timeout": self.timeout,
            "worker_init_fn": self.worker_init_fn,
            "batch_size": self.batch_size,
            "start_method": self.multiprocessing_context
            and self.multiprocessing_context.get_start_method(),
        }
        keys: dict[str, Any] = {k: v for k, v in typed.items() if v is not AUTO and v is not None}
        # torch calls a worker_init_fn only in worker processes.
        if self.worker_init_fn and self.num_workers:
            keys["engine"] = "processes"
        elif self.worker_init_fn:
            del keys["worker_init_fn"]
        device = torch.device(self.device or "cpu")
        # Batches that stay on the CPU are still pinned, for a GPU that the caller moves them to.
        is_trusted = not self._served and (self.preset or is_safe_in_workers(self.dataset))
        pins = self.device is None and is_trusted and torch.cuda.is_available()
        host = detect_host("cuda" if pins else device.type)
        # A start method that the user's script has set takes priority.
        if (method := get_start_method(allow_none=True)) in host.start_methods:
            host = replace(host, start_methods=(method, *host.start_methods))
        return Context(replace(self._preferred, **keys), host=host, device_index=device.index)

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):
            return None if isinstance(self.dataset, IterableDataset) else len(self)
        return None

    def _fixed(self) -> dict[str, Any]:
        """Return the settings that decide which samples each step has."""
        has_plan, length = isinstance(self._chooser, PlanSampler), self._length()
        is_shuffled = self._served.split == "train" if has_plan and self._served else None
        return {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "ranks": self.plan.ranks if has_plan else 1,
            "samples": len(self.dataset) if length and hasattr(self.dataset, "__len__") else None,
            "batches": length,
            "shuffle": is_shuffled if has_plan else not _is_in_order(self._chooser),
        }


class _Pass:
    """The iterator of one epoch. Like torch's, it has a length and can continue after an error."""

    def __init__(self, loader: DataLoader[Any], outcomes: Generator[Any, None, None]) -> None:
        self.loader, self.outcomes = loader, outcomes
        self._fatal: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._fatal:
            raise self._fatal
        try:
            batch = next(self.outcomes)
        except StopIteration:
            raise
        # A dead worker or a timeout is raised on every later call too, so that the caller cannot
        # mistake it for the end of the epoch.
        except Exception as error:
            self._fatal = error
            self.loader.close()
            batch = Failed(error)
        if isinstance(batch, Failed):
            if isinstance(batch.error, SampleError) and self.loader.pool.on_sample_error:
                self.loader.close()
                self.loader.pool.on_sample_error(batch.error)
            raise batch.error
        return batch

    def __len__(self) -> int:
        return len(self.loader)

    def close(self) -> None:
        self.outcomes.close()


def _served(samples: Samples, augment: Any, trains: bool, collate_fn: object) -> Served:
    if collate_fn is not None:
        raise UserError("The fields of Samples make their own batches. Leave out collate_fn.")
    if augment is not None:
        if (augmented := samples.with_augment(augment)).fields == samples.fields:
            raise UserError("`augment` needs Samples that have an Image field. Leave it out.")
        samples = augmented
    return Served(samples.for_training(trains), "train" if trains else "val")


def _outcomes_of(batches: Iterator[Any], skip: int) -> Batches:
    """Yield the batches of torch's own iterator after the first `skip`, with errors as `Failed`."""
    for step in count():
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            batch = Failed(error)
        if step >= skip:
            yield samples_in(batch), batch


def _is_in_order(sampler: Any) -> bool:
    is_shard = isinstance(sampler, DistributedSampler) and not sampler.shuffle
    return is_shard or isinstance(sampler, SequentialSampler) or sampler is None
