"""What every kind of data shares: resolved loader settings, one engine, and a loader a split."""

import math
import pkgutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from stoker.console import log, size
from stoker.errors import SampleError, UserError
from stoker.fields.field import DeviceField
from stoker.loading.batch import Batch
from stoker.loading.cache import CacheMode, CacheUnavailable, Mappable
from stoker.loading.host import Host, detect_host
from stoker.loading.loader import Engine, Loader, make_engine
from stoker.loading.plan import Plan, Sampler, Schedule, Sequential
from stoker.loading.resident import ResidentEngine, why_not_resident
from stoker.loading.settings import LoaderRequest, Preferences, Settings, Workload, resolve
from stoker.loading.worker import Fetcher
from stoker.samples.hold_out import Seen
from stoker.samples.labels import NO_LABEL
from stoker.samples.left_out import LeftOut
from stoker.samples.splitter import Splitter


@dataclass
class DataSummary:
    """The `data` part of `result.json`."""

    name: str
    classes: list[str]
    counts: dict[str, int] = field(default_factory=lambda: {"train": 0, "val": 0, "test": 0})
    cache: str = "none"
    cache_bytes: int = 0
    cached_share: float | None = None  # Of the images, if the cache holds only a part.
    is_sample: bool = False
    sample_note: str | None = None
    skipped: int = 0
    skipped_samples: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)  # In training; empty if unknown.
    unlabelled: list[str] = field(default_factory=list)  # Splits that cannot be scored.
    targets: str | None = None  # `classes`, `tags` or `values`, if that is known.
    left_out: dict[str, int] = field(default_factory=dict)  # Files and rows, by reason.
    overlap: dict[str, int] = field(default_factory=dict)  # A split's samples that also train.


@dataclass(frozen=True)
class Trained:
    """What a checkpoint recorded of the data that its model was trained on."""

    classes: list[str]
    preprocessing: dict[str, Any]
    facts: dict[str, Any]

    @property
    def kind(self) -> str:
        """`classes`, `tags` or `values`."""
        return self.facts.get("target_kind", "classes" if self.classes else "values")

    @property
    def names(self) -> list[str]:
        """Of the model's outputs: its classes, its tags or its values."""
        count, columns = self.facts.get("num_outputs", 1), self.preprocessing.get("label_columns")
        if self.classes or len(columns or ()) == count:
            return self.classes or columns or []
        return ["value"] if count == 1 else [f"value_{number}" for number in range(count)]

    @property
    def tag_separator(self) -> str:
        """What joins a sample's tags in a cell: that of the training data, if it had one."""
        return self.preprocessing.get("tag_separator") or "|"

    def label_numbers(self) -> dict[str, int]:
        """A label may be written as it was in training, or as the name that its class was given."""
        by_name = {name: number for number, name in enumerate(self.classes)}
        return by_name | self.preprocessing.get("label_numbers", {})

    def class_labels(self) -> dict[str, str]:
        """For each class's name, its label as the training data wrote it."""
        numbers = self.label_numbers().items()
        return {self.classes[number]: label for label, number in numbers if number != NO_LABEL}


class InputRow(NamedTuple):
    """One row of what a model is given to predict on."""

    name: str
    row: int | None  # In the split that is served, or None if it is skipped.
    keys: Mapping[str, object] = {}  # Such as its line and its id.
    skipped: str = ""  # Why.


class Data:
    """A dataset's splits, and a loader for each. It needs no Trainer.

    A subclass's `setup` sets `summary`, and calls `serve` with a plan and a fetcher for each split.
    """

    data_option: ClassVar[str] = "arrays"  # The `data=` that reads new input for such a model.
    is_plain: ClassVar[bool] = False  # True where the loaders are a user's own DataLoaders.
    gives_features = False
    device_fields: Mapping[str, DeviceField] = {}  # Those that `prepare_batch` finishes.
    summary: DataSummary
    settings: Settings
    seen = Seen()  # Set before `setup`, where a checkpoint is resumed, scored or started from.

    def __init__(
        self,
        loader: LoaderRequest,
        sampler: Sampler,
        seed: int,
        host: Host | None,
        cache: CacheMode = "none",
    ) -> None:
        super().__init__()
        self.sampler, self.seed = sampler, seed
        self.cache = loader.prefer.cache if cache == "auto" else cache
        self._may_skip_cache = cache == "auto"
        self.request, self.host = loader, host or detect_host()
        self.device = torch.device(self.host.accelerator)  # With no number, it is the current one.
        self.left_out = LeftOut()
        self.findings: dict[str, list[str]] = {}  # The warnings of each check of the manifest.
        self.plans: dict[str, Schedule] = {}
        self.loaders: dict[str, Loader] = {}
        self._engine: Engine | None = None
        self._latest: tuple[Any, int | None] = None, None  # A training batch's index and seed.
        self._has_warned_of_seed = False

    def setup(self, stage: str | None = None) -> None:
        """Read the data, cache it and make the loaders. A second call does nothing."""

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        """In place of `setup`: serve a file or folder to a trained model, as a test split."""
        raise NotImplementedError

    def batches_of(self, items: Any, trained: Trained) -> Iterable[Batch]:
        """With no `setup`: batches of what was given in Python. Several threads may call this."""
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        return self.summary.classes

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        """Finish a batch on its device. Under a Trainer, this is called after the transfer."""
        return batch

    def preparing(self) -> dict[str, Fetcher]:
        """Fetchers that also do the work of `prepare_batch`, for the splits that have one."""
        return {}

    def takes_prepared(self, split: str) -> bool:
        """Whether nothing but `prepare_batch` will see the batches of the pass that is starting."""
        return False

    def seed_of(self, batch: Any) -> int | None:
        """A training batch's seed, even if the batch has been rebuilt as an ordinary dict."""
        (index, latest), self._latest = self._latest, (None, None)
        if (seed := getattr(batch, "seed", None)) is not None:
            return seed
        own = batch.get("index")
        # To compare on a GPU would wait for it. A batch that has been moved is the latest one.
        if latest is not None and (own is None or not own.is_cpu or torch.equal(own, index)):
            return latest
        if not self._has_warned_of_seed:
            self._has_warned_of_seed = True
            log.warning(
                "A batch has no seed, so its augmentation draws from torch's global generator and "
                "may not repeat. To change a batch and keep its seed, start from copy.copy(batch)."
            )
        return None

    def can_score(self, split: str) -> bool:
        """Whether there is such a split, with labels."""
        return bool(self.summary.counts[split]) and split not in self.summary.unlabelled

    def preprocessing(self) -> dict[str, Any]:
        """How a raw sample becomes a model input, as plain values for the checkpoint."""
        return {}

    def fingerprint(self) -> str | None:
        """The digest of the training data, by which a resumed run knows that it has changed."""
        return None

    def version(self) -> str | None:
        """The digest of every split, by which a sweep knows which jobs to run again."""
        return self.fingerprint()

    def model_facts(self) -> dict[str, Any]:
        """What a network or LightningModule is given, if it has a parameter of that name."""
        facts = {"num_classes": len(self.classes), "class_counts": self.summary.class_counts}
        return {name: value for name, value in facts.items() if value}

    def as_trained(self) -> Trained:
        """What a checkpoint is to record."""
        return Trained(self.classes, self.preprocessing(), self.model_facts())

    def report(self) -> dict[str, Any]:
        """Further parts of `result.json`, once training has ended."""
        return {}

    def plain_loader(self, split: str) -> Loader:
        """Every sample of a split once, with no augmentation that can be left out."""
        return self.loader_in_order(self.fetchers[split], self.summary.counts[split])

    def loader_in_order(self, fetcher: Fetcher, count: int) -> Loader:
        """A fetcher's first so many rows, with no worker process."""
        labels = np.zeros(count, np.int8)
        plan = Plan(labels, Sequential(), self.request.batch_size, self.seed, train=False)
        return self._loader_without_processes(plan, fetcher)

    def sample_name(self, split: str, row: int) -> str:
        """What to call a sample in a report."""
        return f"{split} sample {row}"

    def source_row(self, split: str, row: int) -> int:
        """A sample's place in the data that it came from, which a hold-out does not change."""
        return row

    def raw_sample(self, split: str, row: int) -> Any:
        """A sample as a user would give it to a trained model, or None if that is not known."""

    def input_rows(self, split: str) -> Iterator[InputRow]:
        """Every row of new input, in order, the skipped ones too. It may go on past the last."""
        return (InputRow(self.sample_name(split, row), row) for row in count())

    def keys_of(self, split: str) -> np.ndarray | None:
        """The key of each of a split's samples, if they can be told apart."""
        return None

    def exact_values(self, split: str, rows: np.ndarray) -> np.ndarray | None:
        """These samples' values with all their digits, if the data has them at hand."""
        return None

    def seen_in_training(self) -> Seen:
        """For a checkpoint, which keeps its hold-out and knows what it was trained on."""
        return Seen(began_with=self.seen.began_with)

    def splitter_for_run(self, splitter: Splitter) -> Splitter:
        """A starting checkpoint that does not list its samples lends its seed to the hold-out."""
        return splitter if self.seen.seed is None else replace(splitter, seed=self.seen.seed)

    def _with_earlier_samples(self, now: Seen) -> Seen:
        """Add what the weights were trained on before, when the data may have been other."""
        earlier = [keys for keys in (self.seen.trained, self.seen.inherited) if keys is not None]
        trained = now.trained
        if trained is not None and earlier:
            trained = np.unique(np.concatenate([trained, *earlier]))
        kept = {"inherited": self.seen.inherited, "seed": self.seen.seed}
        return replace(now, trained=trained, began_with=self.seen.began_with, **kept)  # type: ignore[arg-type]

    def on_sample_error(self, error: SampleError) -> None:
        """A chance to raise a fuller error when a sample turns out to be unreadable."""

    def cache_failed(self, error: CacheUnavailable, instead: str) -> None:
        """Go on with no cache, unless the user asked for one."""
        if not self._may_skip_cache:
            raise error
        log.warning(f"{error.cause} {instead} instead; see data.cache_dir.")
        self.cache = "none"

    def settle_cache(self, entries: Sequence[Mappable], ram_budget: float = math.inf) -> int:
        """Bring into RAM what was asked for and fits there, and return the entries' size."""
        total, room = sum(entry.nbytes for entry in entries), min(ram_budget, self.host.spare_ram)
        if self.cache == "memory":
            held = 0
            for entry in entries:
                held += entry.load_into_memory(int(room) - held)
            self.host = replace(self.host, available_ram=self.host.available_ram - held)
            if total > room:
                tell = log.info if room == ram_budget else log.warning
                tell(f"RAM holds {size(held)} of the cache's {size(total)}; the rest is mapped.")
                self.cache = "disk"
        self.cache = "disk" if self.cache == "auto" else self.cache
        return total

    def plan(self, split: str, labels: np.ndarray, lengths: np.ndarray | None = None) -> Plan:
        """A split's plan, which also enters its size in the summary."""
        train, request = split == "train", self.request
        self.summary.counts[split] = len(labels)
        if train and self.classes and labels.min() != NO_LABEL:
            self.summary.class_counts = np.bincount(labels, minlength=len(self.classes)).tolist()
        sampler = self.sampler if train else Sequential()
        return Plan(
            labels, sampler, request.batch_size, self.seed, train, request.drop_last, lengths
        )

    def serve(
        self,
        plans: Mapping[str, Schedule],
        fetchers: Mapping[str, Fetcher],
        batch_bytes: int,
        is_cheap: bool = False,
        **traits: bool,
    ) -> None:
        """`traits` are the other fields of a `Workload`."""
        if not plans:
            raise UserError(
                f"{self.summary.name} holds nothing that this model takes. Check the path."
            )
        suits_threads = all(fetcher.suits_threads for fetcher in fetchers.values())
        if self.cache == "device" and (cause := self._why_not_on_device(fetchers)):
            log.warning(f"data.cache=device cannot be used, so it is `disk` instead: {cause}")
            self.cache = self.summary.cache = "disk"
        traits["is_resident"] = self.cache == "device"
        self.workload = Workload(suits_threads, batch_bytes, is_cheap, **traits)
        self.plans, self.fetchers = dict(plans), dict(fetchers)
        self.use(self.request)

    def serve_features(self, fetchers: Mapping[str, Fetcher], batch_bytes: int) -> None:
        """From here on, a batch holds a network's features, and nothing is left to prepare."""
        self.gives_features, self.request = True, replace(self.request, backend=None)
        self.serve({s: self.plans[s].in_order() for s in fetchers}, fetchers, batch_bytes, True)

    def use(self, request: LoaderRequest) -> None:
        """Serve the same batches with other loader settings."""
        self.close()
        self.request, self.settings = request, resolve(request, self.host, self.workload)
        self._preparing: dict[str, Fetcher] = {}
        if request.backend:
            self._engine = pkgutil.resolve_name(request.backend)(self)
        elif self.cache == "device":
            self._engine = ResidentEngine(self.fetchers, self.device)
        else:
            # Processes send bytes, as floats would take four times the shared memory.
            if self.settings.start_method is None:
                self._preparing = {f"{s}, prepared": own for s, own in self.preparing().items()}
            self._engine = make_engine(self.fetchers | self._preparing, self.settings)
        hooks: Any = {"on_sample_error": self.on_sample_error, "fetcher_name": self._fetcher_name}
        self.loaders = {
            split: Loader(split, plan, self._engine, **hooks) for split, plan in self.plans.items()
        }
        if "train" in self.loaders:
            self.loaders["train"].position = self.training_position
            self.loaders["train"].on_batch = self._note_seed

    def dataloaders(self, split: str) -> list[Any]:
        """A split's loader in a list, which is empty if there is no such split."""
        return [self.loaders[split]] if split in self.loaders else []

    def share(self, split: str, rank: int, ranks: int) -> Loader:
        """A split's loader, which from now on gives this rank's part of every step."""
        loader, samples = self.loaders[split], self.summary.counts[split]
        if ranks != loader.plan.ranks:
            loader.plan = self.plans[split] = replace(loader.plan, rank=rank, ranks=ranks)  # type: ignore[type-var]
        if split == "train" and (samples < ranks or not len(loader.plan)):
            raise UserError(
                f"{samples} training samples are too few for {ranks} devices. Use fewer."
            )
        return loader

    def training_position(self) -> tuple[int, int] | None:
        """The epoch and step that the training loader is to start at, if something else decides."""
        return None

    def pass_from(self, split: str, epoch: int, step: int, prepared: bool) -> Loader:
        """A loader for one pass. With `prepared`, the workers may prepare its batches."""
        name = self._prepared_name(split) if prepared else split
        fixed: Any = {"position": lambda: (epoch, step), "fetcher_name": lambda split: name}
        return replace(self.loaders[split], samples=0, **fixed)

    def training_batches(self, epoch: int, prepared: bool = False) -> Iterator[tuple[int, Any]]:
        """An epoch's batches, each after its number of samples, outside any Trainer."""
        loader, before = self.pass_from("train", epoch, 0, prepared), 0
        for batch in loader:
            yield loader.samples - before, batch
            before = loader.samples

    def close(self, error: BaseException | None = None) -> None:
        """Stop the workers. If an error is the reason, it is told what they were doing."""
        if self._engine:
            if error:
                self._engine.explain(error)
            self._engine.close()

    def _fetcher_name(self, split: str) -> str:
        name = self._prepared_name(split)
        return name if name != split and self.takes_prepared(split) else split

    def _prepared_name(self, split: str) -> str:
        return name if (name := f"{split}, prepared") in self._preparing else split

    def _why_not_on_device(self, fetchers: Mapping[str, Fetcher]) -> str | None:
        if self.request.backend:
            return "this loader reads the files itself. Pass loader=auto."
        return why_not_resident(fetchers, self.device, self.host)

    def _note_seed(self, batch: Any) -> None:
        if isinstance(batch, Batch):
            self._latest = batch.get("index"), batch.seed

    def _loader_without_processes(self, plan: Schedule, fetcher: Fetcher) -> Loader:
        workload = replace(self.workload, is_resident=False)
        settings = resolve(LoaderRequest(prefer=Preferences(max_processes=0)), self.host, workload)
        return Loader(
            "", plan, make_engine({"": fetcher}, settings), on_sample_error=self.on_sample_error
        )


def no_labels(place: str) -> UserError:
    """The error for an input that is to be scored, and has no labels."""
    return UserError(f"{place} does not give each sample a label to score. Try task=predict.")
