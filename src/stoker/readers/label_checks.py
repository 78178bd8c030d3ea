"""Are the labels what they seem? Where classes look like something else, the run stops and asks."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from stoker.errors import Ambiguous, some_of
from stoker.readers.part import Part
from stoker.readers.tree import is_table
from stoker.samples.labels import is_integer, is_number, lookalikes, marks_a_gap, tags_in
from stoker.samples.left_out import LeftOut, Reason
from stoker.samples.splitter import split_named
from stoker.samples.tags import likely_separator

_CONTAINER = re.compile(
    r"(jpe?g|png|raw|all|my)?[-_ ]?(images?|imgs?|photos|pictures|files|texts|data(set)?"
    r"|annotations?|labels?|masks?|meta(data)?|trimaps|segmentations?|thumbnails)|raw|processed",
    re.IGNORECASE,
)
_PART = re.compile(r"(.*[-_ ])?(part|batch|chunk|shard|fold|images|imgs)[-_ ]?[0-9]+", re.I)
_QUANTITY = re.compile(
    r"(?<![a-z])(age|year|price|cost|salary|count|height|weight|length|score|points)s?(?![a-z])",
    re.I,
)
_AS_CLASSES = {"If they are the classes after all": ["data.targets=classes"]}
_AS_VALUES = {"To read them as numbers": ["data.targets=values"]}

# What the classes look like, the keys for each other reading, and whether that is sure.
Suspicion = tuple[str, dict[str, list[str]], bool] | None


def of_labels(
    train: Part, left_out: LeftOut, root: Path | None, are_named: bool, may_stop: bool
) -> Iterator[str]:
    """Stop at classes that can hardly be meant, and yield a warning for those that may be.

    `are_named` says that the data itself lists its classes, so that only gaps are looked for.
    """
    counts = train.counts()
    unread = (Reason.UNREAD_TABLE, Reason.NO_SAMPLE)
    tables = [o.name for o in left_out.listed if o.reason in unread and is_table(o.name)]
    suspicions: list[Suspicion] = []
    if not are_named:
        suspicions = [
            _containers(counts, train, tables, root),
            _first_words(counts, train),
            _measurements(counts, train),
            _tags(counts),
            _ids(counts),
        ]
    for text, readings, is_sure in filter(
        None, [next(filter(None, suspicions), None), _gaps(counts)]
    ):
        question = Ambiguous(text, readings | _AS_CLASSES)
        if is_sure and may_stop:
            raise question
        yield str(question)


def of_spelling(counts: dict[str, int]) -> Iterator[str]:
    """Labels that may be slips of the hand."""
    if groups := [" and ".join(map(repr, group)) for group in lookalikes(counts)]:
        yield f"These count as separate classes: {some_of(groups)}. Rename any that are one."
    lone = [repr(label) for label, count in counts.items() if count == 1]
    if lone and median(counts.values()) >= 5:
        yield f"These labels occur only once, and may be slips: {some_of(lone)}."


def _containers(
    counts: dict[str, int], train: Part, tables: list[str], root: Path | None
) -> Suspicion:
    if train.labels_from != "folders":
        return None
    odd = [n for n in counts if _CONTAINER.fullmatch(n) or _PART.fullmatch(n) or split_named(n)]
    # One of them is no cause for doubt: `train` is a vehicle, and `mask` is worn.
    if len(odd) < 2 or 2 * len(odd) < len(counts) or (not tables and len(odd) < len(counts)):
        return None
    found = f"The classes would be {some_of(counts, 5)}, which look like the folders of a download."
    if not tables:
        return f"{found} Give the folder that holds the classes as data.root.", {}, False
    readings = {"To read them": ["data=image_list", f"data.root={root or tables[0]}"]}
    return f"{found} The labels seem to be in {some_of(tables, 3)}.", readings, True


def _first_words(counts: dict[str, int], train: Part) -> Suspicion:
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
        {},
        is_sure,
    )


def _measurements(counts: dict[str, int], train: Part) -> Suspicion:
    numbers = [label for label in counts if is_number(label)]
    if len(counts) < 4 or len(numbers) < 0.9 * len(counts):
        return None
    whole = sorted(int(label) for label in numbers if is_integer(label))
    if len(whole) == len(numbers):
        # Classes are numbered from 0 or 1, and few of the numbers go unused.
        is_numbering = len(whole) <= 20 or (whole[0] in (-1, 0, 1) and whole[-1] < 1.1 * len(whole))
        is_quantity = len(whole) > 10 and any(map(_QUANTITY.search, train.label_columns))
        if is_numbering and not is_quantity:
            return None
    text = f"The {len(counts):,} classes look like measured numbers: {some_of(numbers, 5)}."
    return text, _AS_VALUES, True


def _tags(counts: dict[str, int]) -> Suspicion:
    if (separator := likely_separator(counts)) is None:
        return None
    every_tag = {tag for label in counts for tag in tags_in(label, separator)}
    several = [repr(label) for label in counts if len(tags_in(label, separator)) > 1]
    return (
        f"The {len(counts):,} classes look like sets of {len(every_tag):,} tags, as in "
        f"multi-label data: {some_of(several, 3)}.",
        {"To read them as tags": ["data.targets=tags", f"data.tag_separator={separator}"]},
        True,
    )


def _ids(counts: dict[str, int]) -> Suspicion:
    if len(counts) <= max(20, 0.5 * sum(counts.values())):
        return None
    readings = _AS_VALUES if all(map(is_number, counts)) else {}
    return (
        f"Most of the {len(counts):,} classes have one sample, as ids or measurements do: "
        f"{some_of(counts, 5)}.",
        readings | {"If another column holds the labels": ["data.label_column=NAME"]},
        True,
    )


def _gaps(counts: dict[str, int]) -> Suspicion:
    if not (marks := [label for label in counts if _means_missing(label, counts)]):
        return None
    return (
        f"{sum(map(counts.__getitem__, marks)):,} training samples are labelled "
        f"{some_of(map(repr, marks))}, which looks like a mark for a missing label.",
        {"To leave them out": [f"data.ignore_labels=[{','.join(map(repr, marks))}]"]},
        True,
    )


def _means_missing(label: str, counts: dict[str, int]) -> bool:
    if label == "-1":  # It is a class in -1, 0, 1, where it is common.
        return (
            len(counts) > 2
            and all(map(is_integer, counts))
            and 20 * counts[label] < sum(counts.values())
        )
    return marks_a_gap(label) and not (label == "-" and "+" in counts)
