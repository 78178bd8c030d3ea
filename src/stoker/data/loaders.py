"""A loader for each split. They share one engine, and need no Trainer."""

import pkgutil
from collections import UserDict
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from stoker.console import log
from stoker.data.cache import Cache
from stoker.data.context import Context
from stoker.errors import SampleError, UserError
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.field import Arrival
from stoker.fields.samples import Samples
from stoker.loading.batch import Batch, PreparedBatch
from stoker.loading.loader import Engine, Loader, make_engine
from stoker.loading.plan import Order, Sequential, Step
from stoker.loading.resident import ResidentEngine, why_not_resident
from stoker.loading.settings import LoaderRequest, Preferences, has_room_for_floats, resolve
from stoker.loading.worker import Fetcher


class Loaders(UserDict[str, Loader]):
    """Only the split `train` is augmented, and only it follows `sampler`.

    With `bucket`, samples of similar lengths share a batch. A `cache` may ask for the samples to
    be held on the device. `may_prepare` lets a CPU's workers do the work of `prepare` too.
    """

    # The epoch and step that training is to start at, if a Trainer decides that.
    position: Callable[[], tuple[int, int] | None] = staticmethod(lambda: None)
    # Whether nothing but `prepare` will see the batches of a split's next pass.
    takes_prepared: Callable[[str], bool] = staticmethod(lambda split: False)

    def __init__(
        self,
        splits: Mapping[str, Samples],
        context: Context,
        sampler: Any,
        bucket: bool = False,
        cache: Cache | None = None,
        on_sample_error: Callable[[SampleError], None] = lambda error: None,
        may_prepare: bool = True,
    ) -> None:
        super().__init__()
        self.splits = {name: each.for_training(name == "train") for name, each in splits.items()}
        self.context, self.sampler, self.on_sample_error = context, sampler, on_sample_error
        self.fetchers = {split: samples.fetcher() for split, samples in self.splits.items()}
        size, drop_last = context.loader.batch_size, context.loader.drop_last
        evaluation = Order(Sequential(), size, context.seed, False, drop_last, bucket)
        training = evaluation._replace(sampler=sampler, train=True)
        self.plans = {
            split: samples.plan(training if split == "train" else evaluation)
            for split, samples in self.splits.items()
        }
        first = self.splits["train"] if "train" in splits else next(iter(self.splits.values()))
        self.fields = first.fields  # These prepare every split's batches.
        self.workload = replace(
            first.workload(size, context.host),
            suits_threads=all(fetcher.suits_threads for fetcher in self.fetchers.values()),
            is_resident=cache is not None and self._fits_on_device(cache),
        )
        self._num_classes = len(first.classes) if first.kind == "classes" else 0
        self._may_prepare = may_prepare and context.device.type == "cpu"  # A GPU is faster at it.
        self._engine: Engine | None = None
        self._latest: tuple[Any, int | None] = None, None  # A training batch's index and seed.
        self._has_warned_of_seed, self._in_order = False, True
        self.use(context.loader)

    def use(self, request: LoaderRequest) -> None:
        """Serve the same batches with other loader settings."""
        self.close()
        self.request, self.settings = request, resolve(request, self.context.host, self.workload)
        self.settings = replace(self.settings, in_order=self._in_order)
        self._preparing: dict[str, Fetcher] = {}
        if request.backend:
            self._engine = pkgutil.resolve_name(request.backend)(self)
        elif self.workload.is_resident:
            self._engine = ResidentEngine(self.fetchers, self.context.device)
        else:
            if self._may_prepare and has_room_for_floats(
                self.settings, self.context.host, self.workload
            ):
                for split, fetcher in self.fetchers.items():
                    if isinstance(fetcher, SampleFetcher) and (prepared := fetcher.prepared()):
                        self._preparing[f"{split}, prepared"] = prepared
            self._engine = make_engine(self.fetchers | self._preparing, self.settings)
        for split, plan in self.plans.items():
            self[split] = loader = Loader(split, plan, self._engine)
            loader.on_sample_error, loader.fetcher_name = self.on_sample_error, self._fetcher_name
            if split == "train":
                loader.position, loader.on_batch = lambda: self.position(), self._note_seed

    def of(self, split: str) -> list[Any]:
        """A split's loader in a list, which is empty if there is no such split."""
        return [self[split]] if split in self else []

    def share(self, split: str, rank: int, ranks: int) -> Loader:
        """A split's loader, which from now on gives this rank's part of every step."""
        loader = self[split]
        if ranks != loader.plan.ranks:
            loader.plan = self.plans[split] = replace(loader.plan, rank=rank, ranks=ranks)  # type: ignore[type-var]
        if split == "train" and (
            (count := len(self.splits[split])) < ranks or not len(loader.plan)
        ):
            raise UserError(f"{count} training samples are too few for {ranks} devices. Use fewer.")
        return loader

    def let_batches_overtake(self) -> None:
        """Yield each batch as soon as it is ready, as torch's `in_order=False` does."""
        self._in_order = False
        self.use(self.request)

    def pass_from(self, split: str, epoch: int, step: int, prepared: bool) -> Loader:
        """A loader for one pass. With `prepared`, the workers may prepare its batches."""
        name = self._prepared_name(split) if prepared else split
        return replace(self[split], position=lambda: (epoch, step), fetcher_name=lambda _: name)

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int
    ) -> Generator[Any, None, None]:
        """The batches of steps that no plan has made. The workers may prepare them."""
        return self[split].engine.run(self._prepared_name(split), steps, worker_seed)

    def training_batches(self, epoch: int, prepared: bool = False) -> Iterator[tuple[int, Any]]:
        """An epoch's batches, each after its number of samples, outside any Trainer."""
        loader = self.pass_from("train", epoch, 0, prepared)
        for batch in loader:
            yield loader.last_count, batch

    def in_order(self, samples: Samples) -> Loader:
        """Each of these samples once, with no augmentation and no worker process."""
        samples, workload = samples.for_training(False), replace(self.workload, is_resident=False)
        plan = samples.plan(Order(Sequential(), self.request.batch_size, 0, train=False))
        request = LoaderRequest(prefer=Preferences(max_processes=0))
        engine = make_engine({"": samples.fetcher()}, resolve(request, self.context.host, workload))
        return Loader("", plan, engine, on_sample_error=self.on_sample_error)

    def prepare(self, batch: Any, train: bool) -> Any:
        """Let each field finish a batch on its device."""
        # A worker, or another kind of engine, may have done all but the mixing.
        is_prepared, given = isinstance(batch, PreparedBatch) or bool(self.request.backend), batch
        arrival = Arrival(train, is_prepared, lambda: self._seed_of(given), self._num_classes)
        for name, field in self.fields.items():
            batch = field.prepare(batch, name, arrival)
        return batch

    def close(self, error: BaseException | None = None) -> None:
        """Stop the workers. If an error is the reason, it is told what they were doing."""
        for plan in self.plans.values():
            plan.close()
        if self._engine:
            if error:
                self._engine.explain(error)
            self._engine.close()

    def _fits_on_device(self, cache: Cache) -> bool:
        if cache.mode != "device":
            return False
        cause: str | None = "this loader reads the files itself. Pass loader=auto."
        if not self.context.loader.backend:
            cause = why_not_resident(self.fetchers, self.context.device, self.context.host)
        if cause:
            log.warning(f"data.cache=device cannot be used, so it is `disk` instead: {cause}")
            cache.mode = "disk"
        return not cause

    def _fetcher_name(self, split: str) -> str:
        name = self._prepared_name(split)
        return name if name != split and self.takes_prepared(split) else split

    def _prepared_name(self, split: str) -> str:
        return name if (name := f"{split}, prepared") in self._preparing else split

    def _note_seed(self, batch: Any) -> None:
        if isinstance(batch, Batch):
            self._latest = batch.get("index"), batch.seed

    def _seed_of(self, batch: Any) -> int | None:
        """A training batch's seed, even if a user's hook has rebuilt it as an ordinary dict."""
        (latest_index, latest_seed), self._latest = self._latest, (None, None)
        if isinstance(batch, Batch) and batch.seed is not None:
            return batch.seed
        index = batch.get("index")
        # To compare on a GPU would wait for it. A batch that has been moved is the latest one.
        if latest_seed is not None and (
            index is None or not index.is_cpu or torch.equal(index, latest_index)
        ):
            return latest_seed
        if not self._has_warned_of_seed:
            self._has_warned_of_seed = True
            log.warning(
                "A batch has no seed, so its augmentation draws from torch's global generator and "
                "may not repeat. To change a batch and keep its seed, start from copy.copy(batch)."
            )
        return None
