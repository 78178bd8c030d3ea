"""Arrays of samples and targets: files -> splits -> plans and fetchers -> loaders."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from stoker.arrays.files import is_array_file
from stoker.arrays.find import Pair, arrays_to_score, find_arrays
from stoker.arrays.listed import places_of, samples_of
from stoker.arrays.targets import kind_of, marks_in, values_in
from stoker.console import say
from stoker.data.base import DataSummary, Trained, no_labels
from stoker.data.listed import ListedData
from stoker.errors import UserError
from stoker.fields.array import Array, form_of
from stoker.fields.fetcher import SampleFetcher
from stoker.fields.labels import Labels, unlabelled
from stoker.fields.samples import Samples
from stoker.images.depth import (
    Levels,
    Range,
    TypedRange,
    chosen_range,
    scaling_line,
    scaling_warnings,
)
from stoker.images.device import ModelInputs, with_normalized_image
from stoker.loading.batch import Batch, tensor_bytes
from stoker.samples.manifest import Manifest
from stoker.samples.tags import TagTable
from stoker.samples.targets import Targets
from stoker.samples.values import value_scales, value_table

_FORMS = {
    "bytes": "images of uint8",
    "deep": "images of whole numbers with more than 8 bits",
    "numbers": "numbers that are not read as images",
}


class ArrayData(ListedData):
    """Arrays of samples and targets, mapped from their files. The arguments are `data.*` keys."""

    def __init__(
        self,
        *,
        inputs: ModelInputs,
        samples_key: str | None = None,
        targets_key: str | None = None,
        pixel_range: TypedRange = "auto",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.keys, self.inputs, self.typed_range = (samples_key, targets_key), inputs, pixel_range

    def setup(self, stage: str | None = None) -> None:
        if self.loaders:
            return
        self.fetch_urls()
        pairs = find_arrays(self.locations, *self.keys)
        _check_shapes(pairs)
        samples, stored = pairs["train"]
        say("arrays", f"samples {samples.values.shape} in {samples}, targets in {stored}")
        assert stored
        self.summary = DataSummary((self.locations.root or self.locations.named["train"]).stem, [])
        self.summary.cache_bytes = self.settle_cache([x for x, _ in pairs.values()])
        self.summary.cache = self.cache
        self._serve(pairs, kind_of(stored, self.kind))

    def setup_from_file(self, place: str, trained: Trained, labelled: bool) -> None:
        self.read_from(place)
        samples, stored = arrays_to_score(self.locations, *self.keys)
        if labelled:
            if stored is None or len(stored.values) != len(samples.values):
                raise no_labels(place)
            outputs = trained.facts.get("num_outputs")
            if trained.kind != "classes" and stored.values[0].size != outputs:
                raise UserError(
                    f"The model has {outputs} outputs, and {stored} has the shape "
                    f"{stored.values.shape}. Name the right array with data.targets_key."
                )
        self.trained, self.summary = trained, DataSummary(Path(place).name or place, [])
        _check_fits(samples, trained)
        self._serve({"test": (samples, stored if labelled else None)}, trained.kind)

    def batches_of(self, items: Any, trained: Trained) -> Iterator[Batch]:
        array: Any = SimpleNamespace(values=np.asarray(items))
        _check_fits(array, trained)
        rows, size = np.arange(len(array.values)), self.request.batch_size
        ends = Levels.of_model(trained.preprocessing).pixel_range
        field = Array(array, ends)
        fetcher = SampleFetcher({field.usual_name: field, "label": unlabelled(len(rows))})
        return (fetcher(rows[start : start + size], 0) for start in range(0, len(rows), size))

    def sample_name(self, split: str, row: int) -> str:
        if "train" not in self.loaders:
            return str(row)
        return f"{self.selections[split].source} sample {self.source_row(split, row)}"

    def prepare_batch(self, batch: Any, train: bool) -> Any:
        return with_normalized_image(batch, self.inputs)

    def preprocessing(self) -> dict[str, Any]:
        pixels = {"form": self._form, "pixel_range": self.pixel_range and list(self.pixel_range)}
        return {"kind": "arrays", **pixels, **asdict(self.inputs)}

    def model_facts(self) -> dict[str, Any]:
        outputs = len(self.classes) or self._example["label"].numel()
        sizes = {"input_shape": _input_shape(self._example), "num_outputs": outputs}
        return super().model_facts() | sizes

    def _list(self, pairs: dict[str, Pair], kind: str) -> None:
        """Enter the arrays in the manifest, and split them."""
        locations = self.locations
        locations.tree.take(array.path for pair in pairs.values() for array in pair if array)
        is_inside = any(map(locations.cache_dir.is_relative_to, locations.given()))
        folder = locations.cache_dir if locations.may_write and not is_inside else None
        parts = {split: samples_of(x, y, kind, folder) for split, (x, y) in pairs.items()}
        if self.seen.keys_are_places:
            for split, part in parts.items():
                part.places = places_of(pairs[split][0].values)
        self.manifest = Manifest(parts, self.unused_files(is_array_file))
        if kind == "classes":
            self.manifest.ignore(self.ignored)
            self.read_labels(lambda labels: {})
        else:
            self.targets = Targets(kind, self.trained.classes if self.trained else [], {})
        self.split()

    def _tabulate(self, pairs: dict[str, Pair]) -> None:
        """Put every split's tags or values in one table, whose rows the label numbers then are."""
        read = marks_in if self.targets.kind == "tags" else values_in
        own = {split: read(y) for split, (_, y) in pairs.items() if y}
        if not own:
            return
        if len({values.shape[1:] for values in own.values()}) > 1:
            shapes = ", ".join(f"{pairs[split][1]} {own[split].shape}" for split in own)
            raise UserError(f"The targets differ in shape: {shapes}. Save them in one form.")
        whole, start = np.concatenate(list(own.values())), 0
        for source, values in own.items():
            for split, chosen in self.selections.items():
                if chosen.source == source:
                    self.selections[split] = chosen._replace(labels=start + chosen.rows)
            start += len(values)
        if self.targets.kind == "tags":
            names = [str(number) for number in range(whole.shape[1])]
            self.targets = Targets("tags", names, {}, TagTable.of_marks(whole))
        else:
            scales = self.trained.facts if self.trained else value_scales(own["train"])
            self.targets = Targets("values", [], {}, value_table(whole, scales))

    def _range_of(self, pairs: dict[str, Pair]) -> Range | None:
        """What the samples are scaled from, if they are deep images."""
        if self._form != "deep":
            return None
        arrays = [x.values for x, _ in pairs.values()]  # Those of training come first.
        axes = tuple(range(1, arrays[0].ndim))
        lows, highs = ([end(x, axes).astype(float) for x in arrays] for end in (np.min, np.max))
        if self.trained or not self.seen.is_new_run:
            ends = Levels.of_model((self.trained or self.seen).preprocessing).pixel_range
        else:
            ends = chosen_range(self.typed_range, lows[0], highs[0])
        if ends:
            say("pixels", scaling_line(sum(map(len, arrays)), ends))
            self.note("pixels", scaling_warnings(np.concatenate(lows), np.concatenate(highs), ends))
        return ends

    def _serve(self, pairs: dict[str, Pair], kind: str) -> None:
        self._form = form_of(next(iter(pairs.values()))[0].values)
        self.pixel_range = self._range_of(pairs)
        self._list(pairs, kind)
        if kind != "classes":
            self._tabulate(pairs)
        self.summary.classes = self.targets.classes
        splits = {}
        for split, (source, rows, numbers) in self.selections.items():
            array, targets = pairs[source]
            field = Array(array, self.pixel_range).only(rows)
            label = Labels(numbers, self.targets) if targets else unlabelled(len(rows))
            splits[split] = Samples(**{field.usual_name: field}, label=label)  # type: ignore[arg-type]
        first = splits["train"] if "train" in splits else splits["test"]
        self._example = SampleFetcher(first.fields)(np.arange(1), 0)
        batch_bytes = tensor_bytes(self._example) * self.request.batch_size
        self.serve_samples(splits, batch_bytes, is_cheap=batch_bytes < 200_000)


def _check_fits(array: Any, trained: Trained) -> None:
    values, shape, first = array.values, trained.facts.get("input_shape"), np.arange(1)
    is_numbers = values.ndim and len(values) and values.dtype.kind in "biuf"
    known = trained.preprocessing
    form, ends = known.get("form"), Levels.of_model(known).pixel_range
    if is_numbers and form and form != form_of(values) and values.ndim > 2:
        raise UserError(
            f"This model was trained on {_FORMS[form]}, and the input is {values.dtype} "
            f"{values.shape}, which it would see as other values. Give it the dtype of training."
        )
    fits = is_numbers and (values.ndim > 2 or not ends)
    if not fits or _input_shape(SampleFetcher({"input": Array(array, ends)})(first, 0)) != shape:
        raise UserError(
            f"This model takes an array of samples of the shape {shape}, and the input is "
            f"{values.dtype} {values.shape}. Its first axis must count the samples."
        )


def _input_shape(batch: Batch) -> list[int]:
    return [*batch["image" if "image" in batch else "input"].shape[1:]]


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
        if values.shape[1:] != model.values.shape[1:] or form_of(values) != form_of(model.values):
            raise UserError(
                f"{samples} is {values.dtype} {values.shape}, and {model} is {model.values.dtype} "
                f"{model.values.shape}. Save every split's samples in one form."
            )
