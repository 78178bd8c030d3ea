"""Arrays of samples and targets: files -> splits -> plans and fetchers -> loaders."""

from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from annotated_types import Ge, Lt

from stoker.arrays.fetcher import ArrayFetcher
from stoker.arrays.find import Pair, arrays_to_score, find_arrays
from stoker.arrays.targets import Kind, read_targets
from stoker.console import say
from stoker.errors import UserError
from stoker.images.device import ModelInputs, with_normalized_image
from stoker.labels import NO_LABEL
from stoker.loading.balance import Weighted
from stoker.loading.batch import tensor_bytes
from stoker.loading.cache import CacheMode, change_times, fingerprint
from stoker.loading.data import Data, DataSummary, Trained, no_labels
from stoker.loading.host import Host
from stoker.loading.plan import Sampler, hold_out
from stoker.loading.settings import LoaderRequest
from stoker.paths import data_path


class ArrayData(Data):
    """Arrays of samples and targets, mapped from their files. The arguments are `data.*` keys."""

    def __init__(
        self,
        *,
        sampler: Sampler,
        loader: LoaderRequest,
        inputs: ModelInputs,
        root: str | None = None,
        train: str | None = None,
        val: str | None = None,
        test: str | None = None,
        val_share: Annotated[float, Ge(0), Lt(1)] = 0.1,
        samples_key: str | None = None,
        targets_key: str | None = None,
        targets: Kind = "auto",
        cache: CacheMode = "auto",
        seed: int = 0,
        host: Host | None = None,
    ) -> None:
        super().__init__(loader, sampler, seed, host, cache)
        named = {"train": train, "val": val, "test": test}
        self.root = None if root is None else data_path("data.root", root)
        self.named = {k: data_path(f"data.{k}", v) for k, v in named.items() if v is not None}
        self.keys, self.kind = (samples_key, targets_key), targets
        self.val_share, self.inputs = val_share, inputs

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        pairs = find_arrays(self.root, self.named, *self.keys)
        _check_shapes(pairs)
        samples, stored = pairs["train"]
        self._files = [array.path for array in pairs["train"] if array]
        self._every_file = [array.path for pair in pairs.values() for array in pair if array]
        say("arrays", f"samples {samples.values.shape} in {samples}, targets in {stored}")
        classes, targets = read_targets({s: y for s, (_, y) in pairs.items() if y}, self.kind)
        if not classes and isinstance(self.sampler, Weighted):
            raise UserError("A weighted sampler needs classes, not values. Pass sampler=shuffle.")
        name = (self.root or self.named["train"]).stem
        self.summary = DataSummary(name, classes, unlabelled=sorted(pairs.keys() - targets.keys()))
        self.summary.cache_bytes = self.settle_cache([x for x, _ in pairs.values()])
        self.summary.cache = self.cache

        fetchers = {}
        for split, (x, _) in pairs.items():
            count = len(x.values)
            own = targets.get(split, np.full(count, NO_LABEL))
            fetchers[split] = ArrayFetcher(x, np.arange(count), own)
        if "val" not in fetchers:
            own = targets["train"]
            strata = own if classes else np.zeros(len(own), np.int64)
            for split, rows in zip(
                ("train", "val"), hold_out(strata, self.val_share, self.seed), strict=True
            ):
                fetchers[split] = ArrayFetcher(samples, rows, own[rows])
        self._serve({split: fetcher for split, fetcher in fetchers.items() if len(fetcher.rows)})

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        samples, targets = arrays_to_score(data_path("input", place), *self.keys)
        self._files = self._every_file = [array.path for array in (samples, targets) if array]
        labels = None
        if labelled:
            if targets is None or len(targets.values) != len(samples.values):
                raise no_labels(place)
            kind: Kind = "classes" if trained.classes else "values"
            labels = read_targets({"test": targets}, kind, trained.classes)[1]["test"]
        self._serve_new(Path(place).name or place, samples, labels, trained)

    def setup_from_memory(self, items: Any, trained: Trained) -> None:
        self._serve_new("the input", SimpleNamespace(values=np.asarray(items)), None, trained)

    def sample_name(self, split: str, row: int) -> str:
        return super().sample_name(split, row) if "train" in self.loaders else str(row)

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return with_normalized_image(batch, self.inputs)

    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "arrays", **asdict(self.inputs)}

    def fingerprint(self) -> str:
        return fingerprint([(path.stat().st_size, path.stat().st_mtime_ns) for path in self._files])

    def version(self) -> str:
        return fingerprint(self.fingerprint(), change_times(self._every_file))

    def model_facts(self) -> dict[str, Any]:
        sample = self._example["image" if "image" in self._example else "input"]
        outputs = len(self.classes) or self._example["label"].numel()
        return super().model_facts() | {"input_shape": [*sample.shape[1:]], "num_outputs": outputs}

    def _serve(self, fetchers: dict[str, ArrayFetcher]) -> None:
        plans = {split: self.plan(split, fetcher.targets) for split, fetcher in fetchers.items()}
        first = fetchers["train"] if "train" in fetchers else fetchers["test"]
        self._example = first(np.arange(1), 0)
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size
        self.serve(plans, fetchers, batch_bytes, is_cheap=batch_bytes < 200_000)

    def _serve_new(
        self, name: str, array: Any, labels: np.ndarray | None, trained: Trained
    ) -> None:
        values, shape = array.values, trained.facts.get("input_shape")
        self.summary = DataSummary(name, trained.classes)
        if values.ndim and len(values) and values.dtype.kind in "biuf":
            labels = np.full(len(values), NO_LABEL) if labels is None else labels
            self._serve({"test": ArrayFetcher(array, np.arange(len(values)), labels)})
        if not self.loaders or self.model_facts()["input_shape"] != shape:
            raise UserError(
                f"This model takes an array of samples of the shape {shape}, and the input is "
                f"{values.dtype} {values.shape}. Its first axis must count the samples."
            )


def _check_shapes(pairs: dict[str, Pair]) -> None:
    model = pairs["train"][0]
    for samples, targets in pairs.values():
        values = samples.values
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            raise UserError(
                f"{samples} must hold rows of numbers, and is {values.dtype} {values.shape}."
            )
        if targets and targets.values.shape[:1] != values.shape[:1]:
            raise UserError(
                f"{samples} has the shape {values.shape}, and {targets} has "
                f"{targets.values.shape}. Their first axes must both count the samples."
            )
        is_bytes = [array.values.dtype == np.uint8 for array in (samples, model)]
        if values.shape[1:] != model.values.shape[1:] or is_bytes[0] != is_bytes[1]:
            raise UserError(
                f"{samples} is {values.dtype} {values.shape}, and {model} is {model.values.dtype} "
                f"{model.values.shape}. Save every split's samples in one form."
            )
