"""A loader for a loop of your own, or for a plain Trainer. It needs neither Hydra nor Lightning."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Self

import torch
import torch.distributed as dist

from stoker.annotations import check_value, parameters_of
from stoker.console import log
from stoker.data.dataset import DatasetData
from stoker.data.sample_data import SampleData
from stoker.errors import UserError, did_you_mean
from stoker.fields.field import DeviceField
from stoker.fields.samples import Samples
from stoker.loading.batch import to_device
from stoker.loading.host import detect_host
from stoker.loading.loader import Loader
from stoker.loading.plan import Sequential, Shuffle
from stoker.loading.settings import LoaderRequest

Device = str | torch.device | None
STATE_VERSION = 1


class DataLoader:
    """Batches of `Samples` or of any map-style Dataset, on `device` and ready for the network.

    Each loop gives the next epoch. Once `torch.distributed` is initialised, it gives this rank's
    share of every step. `augment` is that of the `Image` fields. Other keywords are `sampler`,
    `batch_sampler`, `collate_fn`, `classes`, `seed` and the `loader.*` keys.

    With no `shuffle`, sampler, `augment` or `drop_last` it is a loader for evaluation: every epoch
    is the same, and each sample comes once over all ranks, whose numbers of batches may differ.
    """

    batch_sampler = None  # Lightning's prediction loop looks for one.

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        augment: Any = None,
        device: Device = None,
        **settings: Any,
    ) -> None:
        for_training = (settings.get(key) for key in ("sampler", "batch_sampler", "drop_last"))
        trains = shuffle or augment is not None or any(for_training)
        served = dataset if augment is None else _augmented(dataset, augment)
        fixed = {"train": served, "val": None if trains else served, "test": None, "val_share": 0}
        usual = {"sampler": Shuffle() if shuffle else Sequential(), "batch_size": batch_size}
        data = make_data(DatasetData, device, usual | settings, **fixed)
        self.attach(data, "train" if trains else "val", device, dataset)

    @classmethod
    def of(cls, data: SampleData, split: str, device: Device) -> Self:
        """The loader of one split of what a reader finds."""
        made = cls.__new__(cls)
        made.attach(data, split, device, None)
        return made

    def attach(self, data: SampleData, split: str, device: Device, dataset: Any) -> None:
        """Set the data up, and serve this split of it from its start."""
        data.device = torch.device(device or "cpu")
        data.setup()
        if split not in data.loaders:
            raise UserError(
                f"{data.summary.name} has no split {split!r}. It has {', '.join(data.loaders)}."
            )
        for warning in data.settings.warnings:
            log.warning(warning)
        self.data, self.split, self.device = data, split, data.device
        self.dataset = data.splits[split] if dataset is None else dataset
        self._index_of = dataset.index_of if isinstance(dataset, Samples) else None
        # Each is an epoch and a step: where the batches that were given end, and where a new loop
        # would start. They differ while a loop is under way.
        self._reached = self._next = (0, 0)

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A label is a place in this list."""
        return self.data.classes

    @property
    def sampler(self) -> Self:
        """Training loops, Lightning's among them, call `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        return len(self._share())

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self._reached = self._next
        self._next = epoch + 1, 0
        self._share()
        loader = self.data.pass_from(self.split, epoch, start, prepared=True)
        with closing(iter(loader)) as batches:  # type: ignore[type-var]
            for step, batch in enumerate(batches, start + 1):
                if self._index_of:
                    batch["index"] = torch.from_numpy(self._index_of(batch["index"].numpy()))
                batch = to_device(batch, self.device)
                batch = self.data.prepare_batch(batch, train=self.split == "train")
                self._reached = epoch, step
                yield batch
        self._reached = self._next

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. If a loaded state lies in that epoch, it still holds."""
        if epoch != self._next[0]:
            self._next = epoch, 0
        self._reached = self._next

    def state_dict(self) -> dict[str, Any]:
        """Plain values that say which batches have been given. They are the same on every rank."""
        epoch, step = self._reached
        return {"format_version": STATE_VERSION, "epoch": epoch, "step": step, **self._fixed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next loop start with the batch that would have come next."""
        if state.get("format_version") != STATE_VERSION:
            raise UserError("This is no state of a Stoker loader, or is that of a newer version.")
        for name, value in self._fixed().items():
            if state[name] != value:
                raise UserError(
                    f"The loader's state was saved with {name}={state[name]}, and it now has "
                    f"{name}={value}, so its steps hold other samples. Restore that, or leave the "
                    f"state out and start the epoch again with set_epoch({state['epoch']})."
                )
        self._reached = self._next = state["epoch"], state["step"]

    def close(self) -> None:
        """Stop the workers. Another loop would start new ones."""
        self.data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _share(self) -> Loader:
        if dist.is_available() and dist.is_initialized():
            return self.data.share(self.split, dist.get_rank(), dist.get_world_size())
        return self.data.share(self.split, 0, 1)

    def _fixed(self) -> dict[str, int]:
        """What decides the samples of each step."""
        return {
            "seed": self.data.seed,
            "batch_size": self.data.request.batch_size,
            "samples": self.data.summary.counts[self.split],
            "ranks": self._share().plan.ranks,
        }


def loader(
    dataset: Any,
    *,
    shuffle: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """A `DataLoader` that has a run's default batch size, and not torch's."""
    settings = {"batch_size": LoaderRequest().batch_size, "collate_fn": collate_fn, **settings}
    return DataLoader(dataset, shuffle=shuffle, device=device, **settings)


def _augmented(dataset: Any, augment: Any) -> Samples:
    if not isinstance(dataset, Samples) or not dataset.device_fields():
        raise UserError("`augment` needs Samples that have an Image field. Leave it out.")
    return dataset.with_fields(
        lambda field: field.with_augment(augment) if isinstance(field, DeviceField) else field
    )


def make_data(kind: Any, device: Device, settings: dict[str, Any], **fixed: Any) -> SampleData:
    """Make a `Data` class from `data.*` and `loader.*` keys, checked as a config's would be."""
    of_loader, of_data = parameters_of(LoaderRequest)[0], parameters_of(kind)[0]
    known = {k: v for k, v in (of_loader | of_data).items() if k not in (*fixed, "loader", "host")}
    settings = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
    for key, value in settings.items():
        if key not in known:
            raise UserError(f"The loader has no setting {key}.{did_you_mean(key, known)}")
        if key in ("sampler", "inputs") and isinstance(value, str) and kind is not DatasetData:
            raise UserError(f"{key} takes an object, not {value!r}. See docs/own-loop.md.")
        if isinstance(value, int | float | str):
            check_value(key, value, known[key])
    request = LoaderRequest(**{key: settings.pop(key) for key in of_loader if key in settings})
    host = detect_host(torch.device(device or "cpu").type)
    return kind(loader=request, host=host, **settings, **fixed)
