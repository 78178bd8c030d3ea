"""Arrays of samples and targets: files -> splits -> plans and fetchers -> loaders."""

from collections.abc import Iterator
from dataclasses import asdict, replace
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
from stoker.loading.batch import Batch, tensor_bytes
from stoker.loading.cache import change_times, fingerprint
from stoker.loading.data import DataSummary, Trained, no_labels
from stoker.loading.sample_data import SampleData
from stoker.samples.labels import NO_LABEL
from stoker.samples.manifest import Manifest, Samples
from stoker.samples.targets import Targets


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
        self.summary = DataSummary(
            (self.locations.root or self.locations.named["train"]).stem, classes
        )
        self.summary.cache_bytes = self.settle_cache([x for x, _ in pairs.values()])
        self.summary.cache = self.cache
        fetchers = self._fetchers(pairs, classes, targets)
        if not classes:
            self.note_values(fetchers["train"].targets)
        self._serve(fetchers)

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        self.read_from(place)
        samples, stored = arrays_to_score(self.locations, *self.keys)
        targets = {}
        if labelled:
            if stored is None or len(stored.values) != len(samples.values):
                raise no_labels(place)
            targets = read_targets({"test": stored}, trained.kind, trained.classes)[1]
            outputs = trained.facts.get("num_outputs")
            if trained.kind != "classes" and targets["test"][0].size != outputs:
                raise UserError(
                    f"The model has {outputs} outputs, and {stored} has the shape "
                    f"{stored.values.shape}. Name the right array with data.targets_key."
                )
        self.trained, self.summary = (
            trained,
            DataSummary(Path(place).name or place, trained.classes),
        )
        pairs = {"test": (samples, stored)}
        _check_fits(samples, trained)
        self._serve(self._fetchers(pairs, trained.classes, targets))

    def batches_of(self, items: Any, trained: Trained) -> Iterator[Batch]:
        array: Any = SimpleNamespace(values=np.asarray(items))
        _check_fits(array, trained)
        rows, size = np.arange(len(array.values)), self.request.batch_size
        fetcher = ArrayFetcher(array, rows, np.full(len(rows), NO_LABEL))
        return (fetcher(rows[start : start + size], 0) for start in range(0, len(rows), size))

    def sample_name(self, split: str, row: int) -> str:
        if "train" not in self.loaders:
            return str(row)
        return f"{self.selections[split].source} sample {self.source_row(split, row)}"

    def raw_sample(self, split: str, row: int) -> np.ndarray:
        fetcher: Any = self.fetchers[split]
        return np.array(fetcher.samples.values[fetcher.rows[row]])

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return with_normalized_image(batch, self.inputs)

    def preprocessing(self) -> dict[str, Any]:
        return {"kind": "arrays", **asdict(self.inputs)}

    def fingerprint(self) -> str:
        return fingerprint([(path.stat().st_size, path.stat().st_mtime_ns) for path in self._files])

    def version(self) -> str:
        return fingerprint(self.fingerprint(), change_times(self._every_file))

    def model_facts(self) -> dict[str, Any]:
        outputs = len(self.classes) or self._example["label"].numel()
        sizes = {"input_shape": _input_shape(self._example), "num_outputs": outputs}
        return super().model_facts() | sizes

    def _fetchers(
        self, pairs: dict[str, Pair], classes: list[str], targets: dict[str, np.ndarray]
    ) -> dict[str, ArrayFetcher]:
        """List the arrays in the manifest, and serve the rows that it gives to each split."""
        self._files = [array.path for array in next(iter(pairs.values())) if array]
        self._every_file = [array.path for pair in pairs.values() for array in pair if array]
        self.locations.tree.take(self._every_file)
        kind = self.trained.kind if self.trained else self.kind
        is_classes = bool(classes) and kind != "tags"
        named = classes if is_classes else []
        parts = {s: _samples(x, named, targets.get(s)) for s, (x, _) in pairs.items()}
        self.manifest = Manifest(parts, self.unused_files(is_array_file))
        if is_classes:
            self.read_labels(lambda labels: dict(zip(classes, classes, strict=True)))
        else:
            self.targets = Targets("tags" if classes else "values", classes, {})
        return {
            split: ArrayFetcher(
                pairs[source][0],
                rows,
                targets[source][rows] if source in targets else np.full(len(rows), NO_LABEL),
            )
            for split, (source, rows, _) in self.split().items()
        }

    def _serve(self, fetchers: dict[str, ArrayFetcher]) -> None:
        labels = {split: fetcher.targets for split, fetcher in fetchers.items()}
        if self.targets.kind == "tags" and "train" in labels:  # Each sample is a row of the table.
            self.targets = replace(self.targets, table=labels["train"])
            labels["train"] = np.arange(len(labels["train"]))
        plans = {split: self.plan(split, own) for split, own in labels.items()}
        first = fetchers["train"] if "train" in fetchers else fetchers["test"]
        self._example = first(np.arange(1), 0)
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size
        self.serve(plans, fetchers, batch_bytes, is_cheap=batch_bytes < 200_000)


def _check_fits(array: Any, trained: Trained) -> None:
    values, shape, first = array.values, trained.facts.get("input_shape"), np.arange(1)
    is_numbers = values.ndim and len(values) and values.dtype.kind in "biuf"
    if not is_numbers or _input_shape(ArrayFetcher(array, first, first)(first, 0)) != shape:
        raise UserError(
            f"This model takes an array of samples of the shape {shape}, and the input is "
            f"{values.dtype} {values.shape}. Its first axis must count the samples."
        )


def _input_shape(batch: Batch) -> list[int]:
    return [*batch["image" if "image" in batch else "input"].shape[1:]]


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
