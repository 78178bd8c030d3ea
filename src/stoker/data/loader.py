"""A loader for a loop of your own, or for a plain Trainer. It needs neither Hydra nor Lightning."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from stoker.annotations import check_value, parameters_of
from stoker.console import log
from stoker.data.context import Context
from stoker.data.dataset import as_sampler, as_samples, may_bucket
from stoker.data.loaders import Loaders
from stoker.data.splits import Splits
from stoker.data.summary import check
from stoker.errors import UserError, did_you_mean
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
    data: Splits  # All that the reader returned, for `image_loader` and `text_loader`.
    _index_of: Callable[[np.ndarray], np.ndarray] | None = None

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
        known = dict.fromkeys(("sampler", "batch_sampler", "collate_fn", "classes"), Any)
        context, options = settings_of({"batch_size": batch_size, **settings}, known, device)
        sampler, batch_sampler = options.get("sampler"), options.get("batch_sampler")
        has_order = sampler is not None or batch_sampler is not None
        trains = shuffle or augment is not None or has_order or context.loader.drop_last
        samples = as_samples("train", dataset, options.get("collate_fn"), options.get("classes"))
        if augment is not None:
            if (augmented := samples.with_augment(augment)).fields == samples.fields:
                raise UserError("`augment` needs Samples that have an Image field. Leave it out.")
            samples = augmented
        if sampler is None:
            sampler = Shuffle() if shuffle else Sequential()
        order = as_sampler(samples, sampler, batch_sampler, is_whole=True)
        split = "train" if trains else "val"
        self.attach(Loaders({split: samples}, context, order, may_bucket(order)), dataset)
        self._index_of = dataset.index_of if isinstance(dataset, Samples) else None

    @classmethod
    def of(cls, splits: Splits, split: str, sampler: Any, bucket: bool = False) -> Self:
        """The loader of one of the splits that a reader has returned."""
        if split not in splits:
            raise UserError(f"{splits.name} has no split {split!r}. It has {', '.join(splits)}.")
        check(splits)
        chosen, cache = {split: splits[split]}, splits.cache
        loaders = Loaders(chosen, splits.context, sampler, bucket, cache, splits.on_sample_error)
        made = cls.__new__(cls)
        made.attach(loaders, splits[split])
        made.data = splits
        return made

    def attach(self, loaders: Loaders, dataset: Any) -> None:
        """Serve the one split of these loaders, from its start."""
        for warning in loaders.settings.warnings:
            log.warning(warning)
        self.loaders, self.dataset, self.device = loaders, dataset, loaders.context.device
        [self.split] = loaders
        # Each is an epoch and a step: where the batches that were given end, and where a new loop
        # would start. They differ while a loop is under way.
        self._reached = self._next = (0, 0)

    @property
    def classes(self) -> list[str]:
        """The names of the classes. A label is a place in this list."""
        return self.loaders.splits[self.split].classes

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
        loader = self.loaders.pass_from(self.split, epoch, start, prepared=True)
        with closing(iter(loader)) as batches:  # type: ignore[type-var]
            for step, batch in enumerate(batches, start + 1):
                if self._index_of:
                    batch["index"] = torch.from_numpy(self._index_of(batch["index"].numpy()))
                batch = to_device(batch, self.device)
                batch = self.loaders.prepare(batch, train=self.split == "train")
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
        self.loaders.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _share(self) -> Loader:
        if dist.is_available() and dist.is_initialized():
            return self.loaders.share(self.split, dist.get_rank(), dist.get_world_size())
        return self.loaders.share(self.split, 0, 1)

    def _fixed(self) -> dict[str, int]:
        """What decides the samples of each step."""
        return {
            "seed": self.loaders.context.seed,
            "batch_size": self.loaders.request.batch_size,
            "samples": len(self.loaders.splits[self.split]),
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


def settings_of(
    keywords: dict[str, Any], others: dict[str, Any], device: Device
) -> tuple[Context, dict[str, Any]]:
    """Check a loader's keywords as a config's would be, and take `seed` and the `loader.*` keys.

    `others` has the type of each further keyword that is allowed. Those are returned as they are.
    """
    of_loader = parameters_of(LoaderRequest)[0]
    known = of_loader | others | {"seed": int}
    keywords = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keywords.items()}
    for key, value in keywords.items():
        if key not in known:
            raise UserError(f"The loader has no setting {key}.{did_you_mean(key, known)}")
        if known[key] is object and isinstance(value, str):
            raise UserError(f"{key} takes an object, not {value!r}. See docs/loader.md.")
        if isinstance(value, int | float | str):
            check_value(key, value, known[key])
    request = LoaderRequest(**{key: keywords.pop(key) for key in of_loader if key in keywords})
    chosen = torch.device(device or "cpu")
    host = detect_host(chosen.type)
    return Context(request, keywords.pop("seed", 0), host, device_index=chosen.index), keywords
