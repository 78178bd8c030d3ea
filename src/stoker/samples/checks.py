"""The three things that have to hold of every manifest. A run and the doctor both ask here.

1. Every file and row under the root is used, or counted as left out with its reason.
2. No sample is on both sides of a split.
3. The labels are what they seem.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from stoker.console import as_command, own_command
from stoker.errors import UserError, some_of
from stoker.samples.labels import is_integer, is_number, lookalikes, tags_in
from stoker.samples.left_out import Reason
from stoker.samples.manifest import Manifest, Samples, Selection
from stoker.samples.splitter import is_among, is_held_out_name, split_named
from stoker.samples.tree import is_table

_CONTAINER = re.compile(
    r"(jpe?g|png|raw|all|my)?[-_ ]?(images?|imgs?|photos|pictures|files|texts|data(set)?"
    r"|annotations?|labels?|masks?|meta(data)?|trimaps|segmentations?|thumbnails)|raw|processed",
    re.IGNORECASE,
)
_PART = re.compile(r"(.*[-_ ])?(part|batch|chunk|shard|fold|images|imgs)[-_ ]?[0-9]+", re.I)
_MISSING = re.compile(
    r"-+|\u2013|\u2014|\?+|nan|n/?a|n\.a\.|<na>|null|nil|none|missing|unsup|unlabell?ed"
    r"|#[a-z/0]+[!?]|#n/a",
    re.IGNORECASE,
)
_SEPARATORS = ",;| "


def of_files(manifest: Manifest) -> list[str]:
    """What was left out and may be missed, and what a reader was not sure of."""
    return [*manifest.left_out.warnings(), *manifest.doubts]


def overlap(manifest: Manifest, splits: dict[str, Selection]) -> dict[str, np.ndarray]:
    """For validation and test, the rows that are training samples too."""
    if "train" not in splits or (trained := manifest.keys_of(splits["train"])) is None:
        return {}
    others = {name: split for name, split in splits.items() if split.source != "train"}
    found = {
        name: split.rows[is_among(keys, trained)]
        for name, split in others.items()
        if (keys := manifest.keys_of(split)) is not None
    }
    return {name: rows for name, rows in found.items() if len(rows)}


def of_splits(
    manifest: Manifest,
    splits: dict[str, Selection],
    shared: dict[str, np.ndarray],
    is_grouped: bool,
) -> Iterator[str]:
    """Samples and groups on both sides, and repeats. `shared` is what `overlap` found."""
    for name, rows in shared.items():
        example = manifest.parts[name].name(rows[0])[-100:]
        yield (
            f"{len(rows):,} of the {len(splits[name].rows):,} {name} samples are in training too, "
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
        if not (is_grouped or is_held_out):  # A column that merely looks like groups.
            continue
        if count := is_among(part.groups[split.rows], train.groups[splits["train"].rows]).sum():
            column = train.group_column
            fix = "Keep each group in one split only."
            if not is_grouped:
                fix = f"To keep them apart, pass {as_command([f'data.group_column={column}'])}."
            yield f"{count:,} {name} samples share their {column} with training samples. {fix}"


def of_labels(manifest: Manifest, root: Path | None, may_stop: bool) -> Iterator[str]:
    """Classes that look like something else. Where they can hardly be meant, this stops."""
    train = manifest.parts["train"]
    counts = train.counts()
    unread = (Reason.UNREAD_TABLE, Reason.NO_SAMPLE)
    tables = [o.name for o in manifest.left_out.listed if o.reason in unread and is_table(o.name)]
    suspicions = [
        _containers(counts, train, tables, root),
        _first_words(counts, train),
        _numbers(counts),
        _tags(counts),
        _mostly_unique(counts),
    ]
    for text, is_sure in [*filter(None, suspicions)][:1]:
        if is_sure and may_stop:
            raise UserError(
                f"{text}\nIf they are the classes after all, pass data.targets=classes."
            )
        yield f"{text}\nIf they are meant as classes, data.targets=classes says so."
    if marks := [label for label in counts if _means_missing(label, counts)]:
        ignore = f"data.ignore_labels=[{','.join(map(repr, marks))}]"
        typed = as_command([ignore]) if "!" in ignore else f'"{ignore}"'  # This suits any shell.
        yield (
            f"{sum(map(counts.__getitem__, marks)):,} training samples are labelled "
            f"{some_of(map(repr, marks))}, which looks like a mark for a missing label, and counts "
            f"as a class. To leave them out, pass {typed}."
        )


def of_spelling(manifest: Manifest) -> Iterator[str]:
    """Labels that may be slips of the hand."""
    counts = manifest.parts["train"].counts()
    if groups := [" and ".join(map(repr, group)) for group in lookalikes(counts)]:
        yield f"These count as separate classes: {some_of(groups)}. Rename any that are one."
    lone = [repr(label) for label, count in counts.items() if count == 1]
    if lone and median(counts.values()) >= 5:
        yield f"These labels occur only once, and may be slips: {some_of(lone)}."


def _repeats(train: Samples) -> Iterator[str]:
    if train.keys is None:
        return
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


Suspicion = tuple[str, bool] | None  # What the classes look like, and whether that is sure.


def _containers(
    counts: dict[str, int], train: Samples, tables: list[str], root: Path | None
) -> Suspicion:
    if train.labels_from != "folders":
        return None
    odd = [n for n in counts if _CONTAINER.fullmatch(n) or _PART.fullmatch(n) or split_named(n)]
    # One of them is no cause for doubt: `train` is a vehicle, and `mask` is worn.
    if len(odd) < 2 or 2 * len(odd) < len(counts) or (not tables and len(odd) < len(counts)):
        return None
    found = f"The classes would be {some_of(counts, 5)}, which look like the folders of a download."
    if not tables:
        return f"{found} Give the folder that holds the classes as data.root.", False
    command = own_command(["data=image_list", f"data.root={root or tables[0]}"])
    return (
        f"{found} The labels seem to be in {some_of(tables, 3)}. To read them, run\n  {command}",
        True,
    )


def _first_words(counts: dict[str, int], train: Samples) -> Suspicion:
    if train.labels_from != "first words" or all(map(is_number, counts)):
        return None
    words = [w for row in range(min(200, len(train.codes))) for w in train.name(row).split()]
    lone = sum(count == 1 for count in counts.values())
    is_sure = lone > max(20, 0.3 * len(counts))
    if not is_sure and (len(counts) < 5 or sum(w in counts for w in words) < 0.2 * len(words)):
        return None
    return (
        f"Each line's first word was taken for its label, and the {len(counts):,} classes look "
        f"like ordinary words: {some_of(counts, 8)}. Label each line, or set data.delimiter.",
        is_sure,
    )


def _numbers(counts: dict[str, int]) -> Suspicion:
    fractions = [label for label in counts if "." in label and is_number(label)]
    if len(counts) < 4 or not fractions or sum(map(is_number, counts)) < 0.9 * len(counts):
        return None
    return (
        f"The {len(counts):,} classes look like measured numbers: {some_of(fractions, 5)}. To read "
        "them as numbers, pass data.targets=values.",
        len(counts) > 20 and median(counts.values()) < 5,
    )


def _tags(counts: dict[str, int]) -> Suspicion:
    for separator in _SEPARATORS:
        several = {label: tags for label in counts if len(tags := tags_in(label, separator)) > 1}
        every_tag = {tag for label in counts for tag in tags_in(label, separator)}
        are_known = len(several) >= 2 and all(t in counts for own in several.values() for t in own)
        if are_known or (len(several) >= 3 and len(counts) > 1.2 * len(every_tag)):
            keys = as_command(["data.targets=tags", f"data.tag_separator={separator}"])
            return (
                f"The {len(counts):,} classes look like sets of {len(every_tag):,} tags, as in "
                f"multi-label data: {some_of(map(repr, several), 3)}. If so, pass {keys}",
                False,
            )
    return None


def _mostly_unique(counts: dict[str, int]) -> Suspicion:
    if len(counts) <= max(20, 0.5 * sum(counts.values())):
        return None
    fix = "pass data.targets=values" if all(map(is_number, counts)) else "check data.label_column"
    return (
        f"Most of the {len(counts):,} classes have one sample, as ids or measurements do: "
        f"{some_of(counts, 5)}. If so, {fix}.",
        False,
    )


def _means_missing(label: str, counts: dict[str, int]) -> bool:
    if label == "-1":  # It is a class in -1, 0, 1, where it is common.
        return (
            len(counts) > 2
            and all(map(is_integer, counts))
            and 20 * counts[label] < sum(counts.values())
        )
    return bool(_MISSING.fullmatch(label)) and not (label == "-" and "+" in counts)
