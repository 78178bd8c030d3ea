"""The reader of `data=arrays`: samples and targets in arrays that are memory-mapped from disk."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from stoker.cache.cache import Cache, Key
from stoker.cache.stamps import stamp
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of, row_digests
from stoker.images.array import Array, InRam, form_of
from stoker.images.depth import (
    PixelFormat,
    Range,
    TypedRange,
    chosen_range,
    scaling_line,
    scaling_warnings,
)
from stoker.images.device import ModelInputs
from stoker.loading.context import Context, NewInput
from stoker.readers.array_files import (
    Pair,
    StoredArray,
    arrays_to_score,
    find_arrays,
    is_array_file,
)
from stoker.readers.labelling import Labelling, Part
from stoker.readers.layout import Locations
from stoker.readers.manifest import Manifest, no_labels
from stoker.readers.options import DataOptions
from stoker.readers.splits import Splits
from stoker.samples.batch import sizes_in
from stoker.samples.label_fields import Labels, Tags, Values, unlabelled
from stoker.samples.labels import label_of_value, value_scales
from stoker.samples.samples import Samples

# Arrays are hashed in pieces of this size. The hashes of a smaller array are not worth caching.
PIECE_BYTES = 64 << 20


def kind_of(array: StoredArray, typed: str) -> str:
    """Resolve `data.targets` to "classes", "tags" or "values" for these training targets."""
    if typed != "auto":
        return typed
    values = _plain(array)
    kind = "classes" if _is_one_hot(values) or _looks_like_classes(values) else "values"
    if values.dtype.kind == "f" or kind == "values":
        say("targets", f"taken as {kind}; data.targets changes that")
    return kind


def classes_in(array: StoredArray) -> tuple[np.ndarray, list[str]]:
    """Return each sample's index into the list of distinct labels, and that list."""
    values = _plain(array)
    values = values.argmax(axis=1) if _is_one_hot(values) else values
    if values.ndim != 1:
        raise UserError(
            f"{array} has the shape {values.shape}, so it is not one class per sample. "
            "Pass data.targets=tags for multi-label data, or data.targets=values for regression."
        )
    unique, places = np.unique(values, return_inverse=True)
    return places, [label_of_value(value) for value in unique.tolist()]


def marks_in(array: StoredArray) -> np.ndarray:
    """Return multi-label targets as a Boolean matrix of samples by tags.

    An absent tag must be marked either 0 throughout the array or -1 throughout.
    """
    values = _plain(array)
    if values.ndim != 2 or not any(np.isin(values, (no, 1)).all() for no in (0, -1)):
        raise UserError(
            f"With data.targets=tags, {array} needs one column of 0s and 1s for each tag, but it "
            f"is {values.dtype} {values.shape}. Check data.targets_key."
        )
    return values > 0


def values_in(array: StoredArray) -> np.ndarray:
    """Return each sample's regression targets, some of which may be NaN."""
    values = _plain(array)
    if values.dtype.kind not in "biuf":
        raise UserError(f"{array} holds text, not values to regress. Pass data.targets=classes.")
    return values


def _plain(array: StoredArray) -> np.ndarray:
    values = array.values
    if values.dtype.kind == "f":
        rows = values.reshape(len(values), -1)
        if (is_bad := np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)).any():
            raise UserError(
                f"{array} has NaN or infinity in row {is_bad.argmax()}. Remove or fill such rows."
            )
    return values[:, 0] if values.shape[1:] == (1,) else values


def _is_one_hot(values: np.ndarray) -> bool:
    is_marks = values.ndim == 2 and np.isin(values, (0, 1)).all()
    return bool(is_marks and (values.sum(axis=1) == 1).all())


def _looks_like_classes(values: np.ndarray) -> bool:
    if values.ndim != 1 or values.dtype.kind != "f":
        return values.ndim == 1
    return bool((values % 1 == 0).all()) and len(np.unique(values)) <= min(100, len(values) / 2)


def part_of(array: StoredArray, targets: StoredArray | None, kind: str, cache: Cache) -> Part:
    """Return the manifest's `Part` for the arrays of one split.

    Multi-label and regression targets stay in their arrays, so all samples that have such targets
    get the same placeholder label.
    """
    codes, labels = np.zeros(len(array.values), np.int32), ["a value" if targets else ""]
    further = ""
    if targets and kind == "classes":
        codes, labels = classes_in(targets)
    elif targets:
        further = digest_of(targets.values)
    return Part(
        where=str(array),
        codes=codes,
        labels=labels,
        name=lambda row: f"{array}, row {row}",
        digests=_digests(array, cache),
        further=further,
    )


def _digests(array: StoredArray, cache: Cache) -> np.ndarray:
    values = array.values

    def pieces() -> Iterator[np.ndarray]:
        step = max(1, PIECE_BYTES // values[0].nbytes)
        return (row_digests(values[start : start + step]) for start in range(0, len(values), step))

    version = stamp([array.path]) if values.nbytes > PIECE_BYTES else None
    return cache.open_small(
        Key("digests", str(array), version), pieces, 8 * len(values)
    ).values.copy()


@dataclass(kw_only=True)
class ArrayOptions(DataOptions):
    """The `data.*` keys for reading arrays.

    The keys in `conf/data/_splits.yaml`, such as `root` and `targets`, are accepted too. The
    hold-out keys, such as `val_share`, are arguments of `hold_out` instead.

    Args:
        samples_key: A word in the name of the array of samples. By default, usual names such as
            `x`, `data` and `images` are looked for.
        targets_key: A word in the name of the array of targets. By default, usual names such as `y`
            and `labels` are looked for.
        pixel_range: The pixel values for black and white in images of more than 8 bits. "auto"
            takes the range from the training split, and None leaves the values unscaled.

    Example:
        >>> options = ArrayOptions(root="spectra.npz", samples_key="flux", targets="values")
    """

    samples_key: str | None = None
    targets_key: str | None = None
    pixel_range: TypedRange = "auto"


def read_arrays(options: ArrayOptions, inputs: ModelInputs, context: Context) -> Splits:
    """Read samples and targets from `.npy`, `.npz`, `.pt` or IDX files.

    Args:
        options: Where the arrays are, and how to read them.
        inputs: What the network expects of images. Samples that are images are normalised to match.
        context: The run's context.

    Returns:
        The splits, each with the fields `input` and `label`.

    Example:
        >>> splits = read_arrays(ArrayOptions(root="digits.npz"), ModelInputs(), Context())
    """
    manifest, new = Manifest(options, context), context.new_input
    locations = manifest.locations
    if new and new.place is None:
        blank = Array(InRam(np.empty(0)), inputs=inputs)
        blank.model = new.model
        return manifest.splits("", {"test": Samples(input=blank)})
    if new:
        pairs = {"test": _find_new(locations, options, new)}
        Array.for_model(pairs["test"][0], new.model, inputs)
        name, kind = Path(str(new.place)).name or str(new.place), new.model.kind
    else:
        pairs = find_arrays(locations, options.samples_key, options.targets_key)
        _check_shapes(pairs)
        samples, targets = pairs["train"]
        say("arrays", f"samples {samples.values.shape} in {samples}, targets in {targets}")
        assert targets
        name = (locations.root or locations.named["train"]).stem
        kind = kind_of(targets, options.targets)

    form = form_of(next(iter(pairs.values()))[0].values)
    pixel_range = _range_of(pairs, options, manifest) if form == "deep" else None
    _list(pairs, kind, manifest)
    labels = _class_labels(manifest) if kind == "classes" else _table_labels(pairs, kind, manifest)
    classes, by_split = manifest.labelling.field.classes, {}
    for split, (array, targets) in pairs.items():
        field = Array(array, pixel_range, inputs, "" if new else f"{split} sample ")
        label = labels[split] if targets else unlabelled(len(field), kind, classes)
        by_split[split] = manifest.split_samples(split, {"input": field, "label": label})
    pixels = {"form": form, "pixel_range": pixel_range and list(pixel_range), **asdict(inputs)}
    splits = manifest.splits(name, by_split, preprocessing={"kind": "arrays", **pixels})
    splits.settle_cache([] if new else [array for array, _ in pairs.values()])
    if splits:
        example = splits.first.fetcher()(np.arange(1), 0)
        splits.input_facts = sizes_in(example, len(classes))
    return splits


def _find_new(locations: Locations, options: ArrayOptions, new: NewInput) -> Pair:
    samples, targets = arrays_to_score(locations, options.samples_key, options.targets_key)
    if not new.needs_labels:
        return samples, None
    if targets is None or len(targets.values) != len(samples.values):
        raise no_labels(new.place)
    outputs = new.model.facts.get("num_outputs")
    if new.model.kind != "classes" and targets.values[0].size != outputs:
        raise UserError(
            f"The model has {outputs} outputs, and {targets} has the shape "
            f"{targets.values.shape}. Name the right array with data.targets_key."
        )
    return samples, targets


def _list(pairs: dict[str, Pair], kind: str, manifest: Manifest) -> None:
    locations = manifest.locations
    locations.tree.take(array.path for pair in pairs.values() for array in pair if array)
    is_inside = any(map(manifest.cache.folder.is_relative_to, locations.given()))
    cache = Cache("none") if is_inside else manifest.cache
    for split, (samples, targets) in pairs.items():
        manifest.parts[split] = part_of(samples, targets, kind, cache)
    manifest.count_unused_files(is_array_file)


def _class_labels(manifest: Manifest) -> dict[str, Labels]:
    manifest.ignore()
    manifest.read_labels()
    return {split: manifest.label_field(split) for split in manifest.parts}


def _table_labels(pairs: dict[str, Pair], kind: str, manifest: Manifest) -> dict[str, Labels]:
    """Return each split's multi-label or regression targets as a label field.

    The targets of all splits are joined into one table, and each label is an index into that table.
    """
    read, model = marks_in if kind == "tags" else values_in, manifest.model
    arrays = {split: read(targets) for split, (_, targets) in pairs.items() if targets}
    manifest.labelling = Labelling(unlabelled(0, kind, model.classes if model else []), {}, {})
    if not arrays:
        return {}
    if len({values.shape[1:] for values in arrays.values()}) > 1:
        shapes = ", ".join(f"{pairs[split][1]} {arrays[split].shape}" for split in arrays)
        raise UserError(
            f"The targets differ in shape: {shapes}. Save every split's targets with the same "
            "shape per sample."
        )
    whole = np.concatenate(list(arrays.values()))
    if kind == "tags":
        field = Tags.from_matrix(whole)
    else:
        field = Values(whole, model.facts if model else value_scales(arrays["train"]))
    field.is_stratified, manifest.labelling = False, Labelling(field, {}, {})
    rows = np.split(np.arange(len(whole)), np.cumsum([*map(len, arrays.values())])[:-1])
    return {split: field.taken(indices) for split, indices in zip(arrays, rows, strict=True)}


def _range_of(pairs: dict[str, Pair], options: ArrayOptions, manifest: Manifest) -> Range | None:
    """Return the range of pixel values from which images of more than 8 bits are scaled."""
    # The training array comes first.
    arrays = [samples.values for samples, _ in pairs.values()]
    axes = tuple(range(1, arrays[0].ndim))
    lows, highs = ([end(x, axes).astype(float) for x in arrays] for end in (np.min, np.max))
    if (stored := manifest.context.stored_preprocessing) is None:
        ends = chosen_range(options.pixel_range, lows[0], highs[0])
    else:
        ends = PixelFormat.of_model(stored).pixel_range
    if ends:
        say("pixels", scaling_line(sum(map(len, arrays)), ends))
        warnings = scaling_warnings(np.concatenate(lows), np.concatenate(highs), ends)
        manifest.findings.note("pixels", warnings)
    return ends


def _check_shapes(pairs: dict[str, Pair]) -> None:
    model = pairs["train"][0]
    for samples, targets in pairs.values():
        values = samples.values
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            raise UserError(
                f"{samples} must hold rows of numbers, but it is {values.dtype} {values.shape}."
            )
        if targets and targets.values.shape[:1] != values.shape[:1]:
            raise UserError(
                f"{samples} has the shape {values.shape}, and {targets} has "
                f"{targets.values.shape}. Their first axes must both count the samples."
            )
        if values.shape[1:] != model.values.shape[1:] or form_of(values) != form_of(model.values):
            raise UserError(
                f"{samples} is {values.dtype} {values.shape}, but {model} is {model.values.dtype} "
                f"{model.values.shape}. Save every split's samples with the same dtype and shape."
            )
