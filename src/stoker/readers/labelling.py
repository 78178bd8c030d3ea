"""Check a dataset's raw labels, and turn them into `Classes`, `Tags` or `Values`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from stoker.core.errors import Ambiguous, UserError, some_of
from stoker.core.hashing import digest_of
from stoker.readers.tree import is_table
from stoker.samples.features import Cells
from stoker.samples.hold_out import split_named
from stoker.samples.info import LeftOut, ModelSpec, Reason, SampleInfo
from stoker.samples.label_fields import Classes, Labels, Tags, Values, unlabelled
from stoker.samples.labels import (
    NO_LABEL,
    TagFormat,
    Vocabulary,
    is_integer,
    is_number,
    is_tag_set,
    likely_separator,
    lookalikes,
    marks_a_gap,
    parse_values,
    tags_in,
    value_scales,
)

# A function that maps the training labels to class names, in class order.
ClassNames = Callable[[list[str]], dict[str, str]]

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

# A doubt about the classes: its message, the overrides that select each alternative interpretation,
# and whether the doubt is strong enough to stop the run.
Suspicion = tuple[str, dict[str, list[str]], bool] | None


@dataclass(kw_only=True)
class Part:
    """The columns of one split. Each array has an entry for every sample, used or not."""

    where: str
    # The content hash of each sample's inputs. If None, it is computed from the fields.
    digests: np.ndarray | None = None
    # A hash of each sample's cell in `group_column`, or 0 if the cell is empty.
    groups: np.ndarray | None = None
    group_column: str = ""
    # Each sample's number in `fold_column`, or else -1.
    folds: np.ndarray | None = None
    fold_column: str = ""
    fold_numbers: Sequence[int] = ()

    # Each sample's label, as an index into `labels`.
    codes: np.ndarray
    # The distinct labels. An empty string means no label.
    labels: list[str]
    # A function that returns the path or the text of the sample at an index.
    name: Callable[[int], str]
    # The names of the label columns, if the table has a header.
    label_columns: Sequence[str] = ()
    # The cells of each feature column, by column name.
    features: dict[int | str, Cells] = field(default_factory=dict)
    labels_from: Literal["folders", "first words", ""] = ""
    # The folders inside the class folders.
    inner_folders: list[str] = field(default_factory=list)
    # A mask of the samples that are used. None means all.
    used: np.ndarray | None = None
    # The label counts of a whole stream, whose arrays cover only its first samples.
    whole_counts: dict[str, int] | None = None
    # A content hash of what these arrays lack: the rest of a stream, or an array of multi-label or
    # regression targets.
    further: str = ""

    def identify(self, digests: np.ndarray) -> None:
        """Set the samples' hashes. A sample that has no group becomes a group by itself."""
        self.digests = digests
        if self.groups is not None and not self.groups.all():
            self.groups = np.where(self.groups == 0, digests, self.groups)

    def origin(self) -> SampleInfo:
        """Return the columns that `Samples` keep."""
        return SampleInfo(
            **{k.name: vars(self)[k.name] for k in fields(SampleInfo) if k.name in vars(self)}
        )

    def digest(self) -> str:
        """Return a content hash of the samples in order, with their targets, groups and folds."""
        columns: tuple[object, ...] = self.digests, self.codes, self.groups, self.folds, self.used
        columns += tuple(part for cells in self.features.values() for part in cells)
        return digest_of(*columns, "\n".join(self.labels), self.label_columns, self.further)

    def rows(self) -> np.ndarray:
        """Return the indices of the samples that are used."""
        return np.arange(len(self.codes)) if self.used is None else np.flatnonzero(self.used)

    def of_used(self, values: np.ndarray) -> np.ndarray:
        return values if self.used is None else values[self.used]

    def counts(self) -> dict[str, int]:
        """Count the used samples that have each label."""
        if self.whole_counts is not None:
            return self.whole_counts
        counts = np.bincount(self.of_used(self.codes), minlength=len(self.labels)).tolist()
        return {label: count for label, count in zip(self.labels, counts, strict=True) if count}

    def leave_out(self, rows: np.ndarray | list[int]) -> None:
        if len(rows):
            self.used = np.ones(len(self.codes), bool) if self.used is None else self.used
            self.used[rows] = False


def coded(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Return each label's index into the list of distinct labels, and that list."""
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(places.__getitem__, labels), np.int32, len(labels)), list(places)


def feature_cells(names: list[int | str], rows: Iterable[Sequence[str]]) -> dict[int | str, Cells]:
    """Transpose the feature cells of each sample into one column per name."""
    columns = [*zip(*rows, strict=True)] if names else []
    return {name: Cells(*coded(cells)) for name, cells in zip(names, columns, strict=False)}


class Written(NamedTuple):
    """A split's distinct raw labels, and its location. An empty label means no label."""

    labels: list[str]
    where: str


class Labelling(NamedTuple):
    """A label field that has one entry for each distinct label of a dataset."""

    field: Labels
    # Each label's index in the field.
    indices: dict[str, int]
    # The class number of each label or tag, by its spelling in the data.
    numbers: dict[str, int]

    def field_for(self, labels: Sequence[str], codes: np.ndarray) -> Labels:
        """Return the field of samples whose labels are `labels[code]`."""
        if not any(labels):
            return unlabelled(len(codes), self.field.kind, self.field.classes)
        # A label that is not known here belongs only to samples that are left out.
        indices = np.array([self.indices.get(label, 0) for label in labels], np.int64)
        return self.field.taken(indices[codes])


def kind_of(labels: Iterable[str], typed: str, tags: TagFormat, where: str) -> str:
    """Resolve `data.targets` to "classes", "tags" or "values".

    Lists of labels, and columns of 0 and 1 that overlap, are read as multi-label tags.
    """
    sets = [label for label in labels if is_tag_set(label)]
    if typed == "auto" and (tags.separator or tags.has_marks or any(map(tags_in, sets))):
        return "tags"
    if typed in ("auto", "classes") and sets:
        raise UserError(
            f"In {where}, some samples have several labels or none, and a classifier needs one. "
            "Fix those rows, name one column with data.label_column, or pass data.targets=tags "
            "for multi-label classification."
        )
    return "classes" if typed == "auto" else typed


def labelling_for_training(
    kind: str,
    splits: Mapping[str, Written],
    tags: TagFormat,
    class_names: ClassNames | None = None,
    order: Sequence[str] | None = None,
) -> Labelling:
    """Number the labels of all splits by the training labels. `order` is `data.classes`."""
    if kind == "values":
        rows = _parsed(splits)
        training = np.array([rows[label] for label in splits["train"].labels if label])
        return _values(rows, np.array([*rows.values()]), value_scales(training))
    names = {name for label in splits["train"].labels for name in _names_in(label, kind, tags)}
    advice = "Check data.label_column. If that is one class's folder, give the folder above it."
    vocabulary = Vocabulary.of_labels(names, splits["train"].where, advice)
    named = class_names(vocabulary.names) if class_names else {}
    return _named(kind, splits, tags, vocabulary.renamed(named, order))


def labelling_for_model(
    model: ModelSpec, test: Written, tags: TagFormat, columns: Sequence[str]
) -> Labelling:
    """Number the labels of new input as a trained model does.

    Regression columns that have the names of the model's outputs are matched by name.
    """
    if not any(test.labels):
        return Labelling(unlabelled(1, model.kind, model.classes), {"": 0}, {"": NO_LABEL})
    if model.kind != "values":
        vocabulary = Vocabulary(model.classes, model.label_numbers())
        return _named(model.kind, {"test": test}, tags, vocabulary)
    rows, names = _parsed({"test": test}), model.names
    values = np.array([*rows.values()])
    if values.shape[1] != len(names):
        raise UserError(
            f"The model predicts {len(names)} values, but {test.where} has {values.shape[1]} per "
            "sample. Name its columns with data.label_column."
        )
    if len(names) > 1 and set(columns) == set(names):
        values = values[:, [columns.index(name) for name in names]]
    elif any(c in names and c != name for c, name in zip(columns, names, strict=False)):
        raise UserError(
            f"The model predicts {some_of(names)}, but {test.where} is read as {some_of(columns)}. "
            "List the columns in the model's order with data.label_column."
        )
    return _values(rows, values, model.facts)


def _names_in(label: str, kind: str, tags: TagFormat) -> list[str]:
    return [*filter(None, dict.fromkeys(tags.tags(label) if kind == "tags" else [label]))]


def _named(
    kind: str, splits: Mapping[str, Written], tags: TagFormat, vocabulary: Vocabulary
) -> Labelling:
    names, numbers = dict[str, list[str]](), {"": NO_LABEL}
    for split, (labels, where) in splits.items():
        of_split = {label: _names_in(label, kind, tags) for label in labels}
        numbers |= vocabulary.numbers_in(
            {n for row in of_split.values() for n in row}, split, where
        )
        names |= of_split
    if kind == "tags":
        field: Labels = Tags(names.values(), vocabulary)
    else:
        names.pop("", None)
        field = Classes(names, vocabulary)
        # One extra entry stands for a missing label.
        field.sources, names[""] = np.append(field.sources, NO_LABEL), []
    return Labelling(field, {label: index for index, label in enumerate(names)}, numbers)


def _parsed(splits: Mapping[str, Written]) -> dict[str, list[float]]:
    rows: dict[str, list[float]] = {}
    for labels, where in splits.values():
        rows |= parse_values(labels, where)
    if len(widths := set(map(len, rows.values()))) != 1:
        raise UserError(
            f"The samples have {some_of(sorted(widths)) or 'no'} values. "
            "Give every sample the same number of regression targets."
        )
    return rows


def _values(labels: Iterable[str], values: np.ndarray, scales: Mapping[str, object]) -> Labelling:
    field = Values(values[:, 0] if values.shape[1] == 1 else values, scales, ends_unlabelled=True)
    return Labelling(field, {label: index for index, label in enumerate([*labels, ""])}, {})


def of_labels(
    train: Part, left_out: LeftOut, root: Path | None, are_named: bool, may_stop: bool
) -> Iterator[str]:
    """Yield warnings about training classes that look unintended.

    If the classes are almost surely wrong and `may_stop` is set, raise `Ambiguous` instead.
    `are_named` means that the data itself lists its classes. Then the only check is for labels that
    mark a missing value.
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
    """Yield warnings about labels that may be typos."""
    if groups := [" and ".join(map(repr, group)) for group in lookalikes(counts)]:
        yield (
            f"These count as separate classes: {some_of(groups)}. "
            "If they mean the same class, give them the same spelling."
        )
    lone = [repr(label) for label, count in counts.items() if count == 1]
    if lone and median(counts.values()) >= 5:
        yield f"These labels occur only once, and may be slips: {some_of(lone)}."


def _containers(
    counts: dict[str, int], train: Part, tables: list[str], root: Path | None
) -> Suspicion:
    if train.labels_from != "folders":
        return None
    odd = [n for n in counts if _CONTAINER.fullmatch(n) or _PART.fullmatch(n) or split_named(n)]
    # A single such name is not suspicious, because `train` and `mask` can be real classes.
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
    # A frequent -1 is a real class, as in the labels -1, 0 and 1.
    if label == "-1":
        return (
            len(counts) > 2
            and all(map(is_integer, counts))
            and 20 * counts[label] < sum(counts.values())
        )
    return marks_a_gap(label) and not (label == "-" and "+" in counts)
