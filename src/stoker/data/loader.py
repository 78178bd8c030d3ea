"""`stoker.DataLoader`: torch's DataLoader on the engine. It needs neither Hydra nor Lightning."""

import inspect
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from multiprocessing import get_start_method
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from stoker.data.collate import FieldCollate
from stoker.data.context import Context
from stoker.data.dataset import classes_of
from stoker.data.epochs import Draws, InOrder, Shuffled, by_length, order_seed, without_padding
from stoker.data.loaders import Loaders
from stoker.data.planned import Planned, check_state
from stoker.data.splits import Splits
from stoker.data.workers import DatasetWorkers, is_safe_in_workers
from stoker.errors import UserError
from stoker.fields.samples import Samples
from stoker.loading.batch import pin, to_device
from stoker.loading.datasets import DatasetFetcher
from stoker.loading.host import detect_host
from stoker.loading.plan import Sequential, Step
from stoker.loading.presets import preset_named
from stoker.loading.settings import LoaderRequest, Settings
from stoker.loading.worker import Failed
from stoker.private import index_sampler, is_being_rebuilt_by_lightning

Device = str | torch.device | None
STATE_VERSION = 3
Sample = TypeVar("Sample", covariant=True)


class _LeftOut(int):
    """The default of a setting that is chosen for the machine. Other libraries read it as 0."""

    def __repr__(self) -> str:
        return "auto"


AUTO: Any = _LeftOut()


class DataLoader(torch_data.DataLoader[Sample]):
    """Takes torch's arguments, and gives its batches. The last four arguments are added.

    Workers, pinning and prefetching that are left out are chosen for the machine, as `preset`
    prefers; `settings` says what was chosen. Workers start once, batches do not depend on their
    number, and `state_dict` resumes in mid-epoch.

    `augment` is that of the images of `Samples`. With a `seed`, the order and every random draw
    follow from it and the epoch. With a `device`, batches are moved there.
    """

    data: Splits  # All that the reader returned, for `image_loader` and `text_loader`.

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = AUTO,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = AUTO,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = AUTO,
        pin_memory_device: str = "",
        in_order: bool = True,
        augment: Any = None,
        seed: int | None = None,
        device: Device = None,
        preset: str | None = None,
    ) -> None:
        self.augment, self.seed, self.device, self.preset = augment, seed, device, preset
        self._preferred = preset_named(preset) if preset else LoaderRequest()
        if sampler is None and batch_sampler is None and not isinstance(dataset, IterableDataset):
            sampler = Shuffled(dataset, generator, seed) if shuffle else InOrder(dataset)
            shuffle = False
        inner = getattr(batch_sampler, "sampler", batch_sampler) if sampler is None else sampler
        self._inner = inner  # What chooses the samples, whoever batches them.
        is_rebuilt = is_being_rebuilt_by_lightning()
        self._drops_padding = is_rebuilt and _is_padded_share(inner)
        # The DistributedSampler that Lightning or Fabric adds has a seed that ignores ours.
        self._lightnings_seed: int | None = None
        if is_rebuilt and seed is not None and type(inner) is DistributedSampler:
            self._lightnings_seed, inner.seed = inner.seed, order_seed(seed, 0)
        self._collate: FieldCollate | None = None
        if isinstance(inner, Planned):
            self._collate = FieldCollate.of_plan(inner) if isinstance(dataset, Samples) else None
        elif isinstance(dataset, Samples):
            trains = augment is not None or drop_last or not _is_in_order(inner)
            self._collate = FieldCollate.of(dataset, augment, trains, collate_fn)
            if batch_size is None and batch_sampler is None:
                raise UserError("The fields of Samples make whole batches. Give a batch_size.")
        elif augment is not None:
            raise UserError("`augment` needs Samples that have an Image field. Leave it out.")
        # Lightning may have wrapped torch's constructor to note its arguments, which are not ours.
        inspect.unwrap(torch_data.DataLoader.__init__)(
            self,
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            self._collate or collate_fn,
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
        self._workers: DatasetWorkers | Loaders | None = None
        if isinstance(inner, Planned):
            self._workers = inner.loaders
        self._made_for: object = None  # The settings that those workers have.
        self._epoch = 0  # That of the next loop.
        self._draws: Draws | None = None  # Those of the loop that is under way, or was loaded.
        self._step, self._sampler_epoch = 0, None

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A label is a place in this list."""
        if isinstance(self._inner, Planned):
            return self._inner.loaders.splits[self._inner.split].classes
        return classes_of(self.dataset)

    @property
    def settings(self) -> Settings:
        """The engine, workers and pinning in use, with the reason for each."""
        return self._engine().settings

    def __len__(self) -> int:
        return len(self._inner.share()) if isinstance(self._inner, Planned) else super().__len__()

    def __iter__(self) -> "_Pass":  # type: ignore[override]
        if self.timeout and self.num_workers is not AUTO and not self.num_workers:
            super().__iter__()  # torch refuses this, with its own error.
        return _Pass(self, self._batches())

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. If a loaded state lies in that epoch, it still holds."""
        self._epoch = epoch
        if hasattr(self._inner, "set_epoch"):
            self._inner.set_epoch(epoch)
        if self._draws and self._draws.epoch != epoch:
            self._draws = None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that say which batches have been given."""
        if isinstance(self._inner, Planned):
            return self._inner.state_dict()
        draws = self._draws if self._step != self._length() else None
        return {
            "format_version": STATE_VERSION,
            "epoch": draws.epoch if draws else self._epoch,
            "step": self._step if draws else 0,
            "sampler_epoch": self._sampler_epoch,
            "sampler_seed": None if self._lightnings_seed is None else self._inner.seed,
            "generators": (draws or Draws(self.generator, self.seed, 0)).start,
            **self._fixed(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop start with the batch that would have come next."""
        if isinstance(self._inner, Planned):
            return self._inner.load_state_dict(state)
        check_state(state, [2, STATE_VERSION], self._fixed())
        if self._lightnings_seed is not None:
            stored = state.get("sampler_seed")
            self._inner.seed = self._lightnings_seed if stored is None else stored
        self._epoch, self._step, self._draws = state["epoch"], state["step"], None
        self._sampler_epoch = state["sampler_epoch"]
        if self._step or self.generator:
            self._draws = Draws(self.generator, self.seed, self._epoch)
            self._draws.start, self._draws.is_replay = state["generators"], True

    def close(self) -> None:
        """Stop the workers. Another loop would start new ones."""
        if self._workers is not None:
            self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_workers": None}  # A copy starts its own.

    def _batches(self) -> Generator[Any, None, None]:
        """Nothing happens until the first is asked for, as Lightning sets the epoch only then."""
        device = None if self.device is None else torch.device(self.device)
        batches: Any = self._inner.batches() if isinstance(self._inner, Planned) else self._drawn()
        with closing(batches):
            for batch in batches:
                yield batch if isinstance(batch, Failed) else self._finished(batch, device)

    def _finished(self, batch: Any, device: torch.device | None) -> Any:
        if self._collate:
            batch = self._collate.with_index(batch)
        if device is not None:
            batch = to_device(batch, device)
        if self._collate:
            workers = self._engine()
            batch = workers.prepare(batch, self._collate.trains)
            # Preparing a batch on the CPU may have made new tensors.
            batch = pin(batch) if workers.settings.pin_memory else batch
        return batch

    def _drawn(self) -> Generator[Any, None, None]:
        """The batches of one epoch of the sampler, or of the rest of a loaded one."""
        draws, sampler_epoch = self._draws, getattr(self._inner, "epoch", None)
        # A Trainer that cuts its epochs short saves a state in mid-epoch, and then starts the next.
        has_moved_on = self._step and self._sampler_epoch not in (None, sampler_epoch)
        if draws is None or not draws.is_replay or (has_moved_on and sampler_epoch is not None):
            self._epoch += bool(draws and draws.is_replay)
            draws, self._step = Draws(self.generator, self.seed, self._epoch), 0
        self._draws, self._epoch, self._sampler_epoch = draws, draws.epoch + 1, sampler_epoch
        if isinstance(self.dataset, IterableDataset):  # It has no keys, so torch's own loop runs.
            batches: Any = _outcomes(super().__iter__(), skip=self._step)
        else:
            if isinstance(self._inner, Shuffled):
                self._inner.next_epoch = draws.epoch
            draws_seed = not (self.persistent_workers and draws.epoch)
            steps = draws.steps(self._keys(), self._step, draws_seed)
            batches = self._run(steps, draws.worker_seed)
        draws.is_replay = False
        with closing(batches):
            for step, batch in enumerate(batches, self._step + 1):
                self._step = step
                yield batch
        self._draws = None

    def _keys(self) -> Iterator[Any]:
        keys: Iterable[Any] = index_sampler(self)
        if self._drops_padding and self.batch_sampler is not None:
            keys = without_padding(keys, self._inner)
        elif self._collate and isinstance(self.sampler, Shuffled):
            lengths = self._collate.samples.lengths()
            keys = keys if lengths is None else by_length(keys, lengths)
        yield from keys

    def _run(self, steps: Iterator[Step], worker_seed: int) -> Generator[Any, None, None]:
        workers = self._engine()
        if isinstance(workers, DatasetWorkers):
            return workers.run(steps, worker_seed)
        rows = np.arange(len(self.dataset))  # type: ignore[arg-type]
        return workers.run(*workers, (Step(rows[keys], seed) for keys, seed in steps), worker_seed)

    def _engine(self) -> Any:
        """The workers for the attributes as they are now, since torch lets those be changed."""
        if isinstance(self._inner, Planned):
            return self._inner.loaders
        made_for = (
            *(self.num_workers, self.num_workers is AUTO, self.pin_memory, self.pin_memory is AUTO),
            *(self.collate_fn, self.worker_init_fn),
        )
        if self._workers is None or made_for != self._made_for:
            self.close()
            context = self._context()
            if self._collate:
                split = "train" if self._collate.trains else "val"
                self._workers = Loaders({split: self._collate.samples}, context, Sequential())
                if not self.in_order:
                    self._workers.let_batches_overtake()
            else:
                is_batched = self.batch_sampler is not None
                fetcher = DatasetFetcher(self.dataset, None, self.collate_fn, is_batched)
                self._workers = DatasetWorkers(
                    fetcher, context.loader, context.host, bool(self.preset), self.in_order
                )
            self._made_for = made_for
            weakref.finalize(self, self._workers.close)
        return self._workers

    def _context(self) -> Context:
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
        if self.worker_init_fn and self.num_workers:
            keys["engine"] = "processes"
        elif self.worker_init_fn:  # With no workers, torch does not call it.
            del keys["worker_init_fn"]
        device = torch.device(self.device or "cpu")
        # Batches that stay on the CPU are still pinned, for a GPU that the caller moves them to.
        is_trusted = not self._collate and (self.preset or is_safe_in_workers(self.dataset))
        pins = self.device is None and is_trusted and torch.cuda.is_available()
        host = detect_host("cuda" if pins else device.type)
        # A start method that the script has set comes first.
        if (method := get_start_method(allow_none=True)) in host.start_methods:
            host = replace(host, start_methods=(method, *host.start_methods))
        return Context(replace(self._preferred, **keys), host=host, device_index=device.index)

    def _length(self) -> int | None:
        with suppress(TypeError, NotImplementedError):
            return None if isinstance(self.dataset, IterableDataset) else len(self)
        return None

    def _fixed(self) -> dict[str, Any]:
        """What decides the samples of each step."""
        return {
            "seed": self.seed,
            "batch_size": self.batch_size,
            "batches": self._length(),
            "shuffle": not _is_in_order(self._inner),
        }


class _Pass:
    """One loop over a loader. Like torch's iterator, it has a length."""

    def __init__(self, loader: DataLoader, batches: Generator[Any, None, None]) -> None:
        self.loader, self.batches = loader, batches
        self._fatal: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._fatal:
            raise self._fatal
        try:
            batch = next(self.batches)
        except StopIteration:
            raise
        # A dead worker or a timeout ends the loop, which must not pass for the end of the epoch.
        except Exception as error:
            self._fatal = error
            raise
        if isinstance(batch, Failed):
            raise batch.error
        return batch

    def __len__(self) -> int:
        return len(self.loader)


def _outcomes(batches: Iterator[Any], skip: int) -> Generator[Any, None, None]:
    """Yield the batches of torch's own iterator after the first `skip`, with errors as `Failed`."""
    for step in count():
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Exception as error:
            batch = Failed(error)
        if step >= skip:
            yield batch


def _is_in_order(sampler: Any) -> bool:
    is_share = isinstance(sampler, DistributedSampler) and not sampler.shuffle
    return is_share or isinstance(sampler, SequentialSampler) or sampler is None


def _is_padded_share(sampler: Any) -> bool:
    """Whether it is a rank's share for evaluation, which Lightning fills up with repeats."""
    if not isinstance(sampler, DistributedSampler) or isinstance(sampler, Planned):
        return False
    return not sampler.shuffle and not sampler.drop_last
