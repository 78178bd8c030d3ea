"""The three things that have to hold of every manifest. A run and the doctor both ask here.

1. Every file and row under the root is used, or counted as left out with its reason.
2. No sample is on both sides of a split.
3. The labels are what they seem, which `label_checks.py` looks at.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stoker.errors import some_of
from stoker.samples.manifest import Manifest, Part, Selection
from stoker.samples.splitter import SPLITS, is_among, is_held_out_name


def of_files(manifest: Manifest) -> list[str]:
    """What was left out and may be missed, and what a reader was not sure of."""
    return [*manifest.left_out.warnings(), *manifest.doubts]


def overlap(manifest: Manifest, splits: dict[str, Selection]) -> dict[str, np.ndarray]:
    """The rows of validation that also train, and those of the test that also train or validate."""
    found, earlier = {}, np.empty(0, np.uint64)
    for name in filter(splits.__contains__, SPLITS):
        keys = manifest.keys_of(splits[name])
        if len(rows := splits[name].rows[is_among(keys, earlier)]):
            found[name] = rows
        earlier = np.concatenate([earlier, keys])
    return found


def of_splits(
    manifest: Manifest,
    splits: dict[str, Selection],
    shared: dict[str, np.ndarray],
    has_typed_groups: bool,
) -> Iterator[str]:
    """Samples and groups on both sides, and repeats. `shared` is what `overlap` found."""
    for name, rows in shared.items():
        example = manifest.parts[splits[name].source].name(rows[0])[-100:]
        other = "training or validation" if name == "test" and "val" in splits else "training"
        yield (
            f"{len(rows):,} of the {len(splits[name].rows):,} {name} samples are in {other} too, "
            f"such as {example!r}. They flatter its score: keep each in one split only."
        )
    if "train" not in splits:
        return
    train = manifest.parts["train"]
    yield from _repeats(train)
    if inner := [path for path in train.inner_folders if is_held_out_name(Path(path).name)]:
        yield (
            f"{some_of(inner, 3)} is named as a split, but lies in a class, and so is trained on. "
            "Give every class a folder for each split, or move it out."
        )
    for name, split in splits.items():
        part = manifest.parts[split.source]
        is_held_out = split.source == "train"
        if name == "train" or train.groups is None or part.groups is None:
            continue
        if not (has_typed_groups or is_held_out):  # A column that merely looks like groups.
            continue
        if count := is_among(part.groups[split.rows], train.groups[splits["train"].rows]).sum():
            yield (
                f"{count:,} {name} samples share their {train.group_column} with training "
                "samples. Keep each group in one split only."
            )


def of_classes(splits: dict[str, Selection], classes: list[str]) -> Iterator[str]:
    """Classes that a hold-out has left on one side, although they have enough samples for both."""
    train, val = (
        np.bincount(splits[name].labels, minlength=len(classes)) for name in ("train", "val")
    )
    fix = "More samples or groups of it would help."
    if untrained := [classes[number] for number in np.flatnonzero((train == 0) & (val > 0))]:
        yield (
            f"Every sample of {some_of(untrained)} is held out, so the model cannot learn that "
            f"class, and its scores understate it. {fix}"
        )
    if unscored := [classes[number] for number in np.flatnonzero((val == 0) & (train > 1))]:
        yield f"No sample of {some_of(unscored)} validates, so the scores leave it out. {fix}"


def _repeats(train: Part) -> Iterator[str]:
    keys = train.of_used(train.keys)
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    del ordered
    if len(repeated) > 0.05 * len(keys):
        example = train.name(train.rows()[np.argmax(keys == repeated[0])])[-100:]
        yield (
            f"{len(repeated):,} of the {len(keys):,} samples of {train.where} repeat another, such "
            f"as {example!r}. If one file is a part of another, name just one with data.train=FILE."
        )
    # The lowest and the highest label of each sample that is repeated.
    repeated, codes = np.unique(repeated), train.of_used(train.codes)
    lowest, highest = np.full(len(repeated), len(train.labels)), np.full(len(repeated), -1)
    for start in range(0, len(keys) if len(repeated) else 0, 1 << 18):
        own, labels = keys[start : start + (1 << 18)], codes[start : start + (1 << 18)]
        places = repeated.searchsorted(own).clip(max=len(repeated) - 1)
        is_repeated = repeated[places] == own
        np.minimum.at(lowest, places[is_repeated], labels[is_repeated])
        np.maximum.at(highest, places[is_repeated], labels[is_repeated])
    if len(torn := repeated[lowest != highest]):
        example = train.name(train.rows()[np.argmax(keys == torn[0])])[-100:]
        yield f"{len(torn):,} of the training samples come with two labels, such as {example!r}."
