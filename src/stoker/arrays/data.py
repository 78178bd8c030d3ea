"""Arrays of samples and targets: files -> splits -> plans and fetchers -> loaders."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.arrays.fetcher import ArrayFetcher
from stoker.arrays.files import StoredArray, is_array_file
from stoker.arrays.find import Pair, arrays_to_score, find_arrays
from stoker.arrays.targets import read_targets
from stoker.console import say
from stoker.errors import UserError
from stoker.images.device import ModelInputs, with_normalized_image
from stoker.loading.balance import Weighted
from stoker.loading.batch import tensor_bytes
from stoker.loading.cache import change_times, fingerprint
from stoker.loading.data import DataSummary, Trained, no_labels
from stoker.loading.sample_data import SampleData
from stoker.samples.labels import NO_LABEL
from stoker.samples.manifest import Manifest, Samples
from stoker.samples.targets import Kind, Targets


class ArrayData(SampleData):
    """Arrays of samples and targets, mapped from their files. The arguments are `data.*` keys."""

    def __init__(
        self,
        *,
        inputs: ModelInputs,
        samples_key: str | None = None,
        targets_key: str | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        if self.kind == "tags":
            raise UserError("Arrays take no data.targets=tags. Rows of 0 and 1 can be values.")
        self.keys, self.inputs = (samples_key, targets_key), inputs

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        self.fetch_urls()
        pairs = find_arrays(self.locations, *self.keys)
        _check_shapes(pairs)
        samples, stored = pairs["train"]
        say("arrays", f"samples {samples.values.shape} in {samples}, targets in {stored}")
        classes, targets = read_targets({s: y for s, (_, y) in pairs.items() if y}, self.kind)
        if not classes and isinstance(self.sampler, Weighted):
            raise UserError("A weighted sampler needs classes, not values. Pass sampler=shuffle.")
        self.summary = DataSummary(
            (self.locations.root or self.locations.named["train"]).stem, classes
        )
        self.summary.cache_bytes = self.settle_cache([x for x, _ in pairs.values()])
        self.summary.cache = self.cache
        self._serve(self._fetchers(pairs, classes, targets))

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        self.read_from(place)
        samples, stored = arrays_to_score(self.locations, *self.keys)
        targets = {}
        if labelled:
            if stored is None or len(stored.values) != len(samples.values):
                raise no_labels(place)
            kind: Kind = "classes" if trained.classes else "values"
            targets = read_targets({"test": stored}, kind, trained.classes)[1]
        self.trained, self.summary = (
            trained,
            DataSummary(Path(place).name or place, trained.classes),
        )
        pairs = {"test": (samples, stored)}
        self._serve_new(samples, lambda: self._fetchers(pairs, trained.classes, targets), trained)

    def setup_from_memory(self, items: Any, trained: Trained) -> None:
        array: Any = SimpleNamespace(values=np.asarray(items))
        self.summary = DataSummary("the input", trained.classes)
        self.targets = Targets("classes", trained.classes, {})

        def fetchers() -> dict[str, ArrayFetcher]:
            count = len(array.values)
            return {"test": ArrayFetcher(array, np.arange(count), np.full(count, NO_LABEL))}

        self._serve_new(array, fetchers, trained)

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

    def _fetchers(
        self, pairs: dict[str, Pair], classes: list[str], targets: dict[str, np.ndarray]
    ) -> dict[str, ArrayFetcher]:
        """List the arrays in the manifest, and serve the rows that it gives to each split."""
        self._files = [array.path for array in next(iter(pairs.values())) if array]
        self._every_file = [array.path for pair in pairs.values() for array in pair if array]
        self.locations.tree.take(self._every_file)
        parts = {s: _samples(x, classes, targets.get(s)) for s, (x, _) in pairs.items()}
        self.manifest = Manifest(parts, self.unused_files(is_array_file))
        if classes:
            self.read_labels(lambda labels: dict(zip(classes, classes, strict=True)))
        else:
            self.targets = Targets("values", [], {})
        return {
            split: ArrayFetcher(
                pairs[source][0],
                rows,
                targets[source][rows] if source in targets else np.full(len(rows), NO_LABEL),
            )
            for split, (source, rows, _) in self.split().items()
        }

    def _serve(self, fetchers: dict[str, ArrayFetcher]) -> None:
        plans = {split: self.plan(split, fetcher.targets) for split, fetcher in fetchers.items()}
        first = fetchers["train"] if "train" in fetchers else fetchers["test"]
        self._example = first(np.arange(1), 0)
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size
        self.serve(plans, fetchers, batch_bytes, is_cheap=batch_bytes < 200_000)

    def _serve_new(
        self, array: Any, fetchers: Callable[[], dict[str, ArrayFetcher]], trained: Trained
    ) -> None:
        values, shape = array.values, trained.facts.get("input_shape")
        if values.ndim and len(values) and values.dtype.kind in "biuf":
            self._serve(fetchers())
        if not self.loaders or self.model_facts()["input_shape"] != shape:
            raise UserError(
                f"This model takes an array of samples of the shape {shape}, and the input is "
                f"{values.dtype} {values.shape}. Its first axis must count the samples."
            )


def _samples(array: StoredArray, classes: list[str], targets: np.ndarray | None) -> Samples:
    """To hash every row would read them all, so a key is a row's number in an array like this."""
    values = array.values
    spread = values[:: max(1, len(values) // 64)].tobytes()
    start = xxh3_64_intdigest(spread, len(values)) >> 1
    keys = np.arange(len(values), dtype=np.uint64) + start
    codes, labels = np.zeros(len(values), np.int32), ["" if targets is None else "a value"]
    if classes and targets is not None:
        codes, labels = targets, classes
    return Samples(str(array), codes, labels, lambda row: f"{array}, row {row}", keys)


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
