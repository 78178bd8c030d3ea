"""Turn labels as a dataset writes them into a `Classes`, `Tags` or `Values` field."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stoker.errors import UserError, some_of
from stoker.fields.labels import Classes, Labels, Tags, Values, unlabelled
from stoker.samples.labels import NO_LABEL, Vocabulary, is_tag_set, tags_in
from stoker.samples.tags import TagFormat
from stoker.samples.trained import Trained
from stoker.samples.values import parse_values, value_scales

# From training's labels to a name for each, in the order of the classes.
ClassNames = Callable[[list[str]], dict[str, str]]


class Written(NamedTuple):
    """The different labels of a split, and where the split is. An empty label means none."""

    labels: list[str]
    where: str


class Labelling(NamedTuple):
    """A field that has one sample for each different label of a dataset."""

    field: Labels
    # Each label's index in the field.
    indices: dict[str, int]
    # The class number of each label, or of each tag, as it is written.
    numbers: dict[str, int]

    def field_for(self, labels: Sequence[str], codes: np.ndarray) -> Labels:
        """Return the field of samples whose labels are `labels[code]`."""
        if not any(labels):
            return unlabelled(len(codes), self.field.kind, self.field.classes)
        # A label that is not known here belongs only to samples that are left out.
        indices = np.array([self.indices.get(label, 0) for label in labels], np.int64)
        return self.field.taken(indices[codes])


def kind_of(labels: Iterable[str], typed: str, tags: TagFormat, where: str) -> str:
    """Resolve `data.targets`. Lists, and columns of 0 and 1 that overlap, are taken as tags."""
    sets = [label for label in labels if is_tag_set(label)]
    if typed == "auto" and (tags.separator or tags.has_marks or any(map(tags_in, sets))):
        return "tags"
    if typed in ("auto", "classes") and sets:
        raise UserError(
            f"In {where}, some samples have several labels or none, and a classifier needs one. "
            "Mend those rows, name one column with data.label_column, or pass data.targets=tags."
        )
    return "classes" if typed == "auto" else typed


def labelling_for_training(
    kind: str,
    splits: Mapping[str, Written],
    tags: TagFormat,
    class_names: ClassNames | None = None,
    order: Sequence[str] | None = None,
) -> Labelling:
    """Number the labels by those of the training split. `order` is `data.classes`."""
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
    model: Trained, test: Written, tags: TagFormat, columns: Sequence[str]
) -> Labelling:
    """Number new labels as a model does. Columns named like the model's outputs go by name."""
    if not any(test.labels):
        return Labelling(unlabelled(1, model.kind, model.classes), {"": 0}, {"": NO_LABEL})
    if model.kind != "values":
        vocabulary = Vocabulary(model.classes, model.label_numbers())
        return _named(model.kind, {"test": test}, tags, vocabulary)
    rows, names = _parsed({"test": test}), model.names
    values = np.array([*rows.values()])
    if values.shape[1] != len(names):
        raise UserError(
            f"The model gives {len(names)} values, and {test.where} has {values.shape[1]} a "
            "sample. Name its columns with data.label_column."
        )
    if len(names) > 1 and set(columns) == set(names):
        values = values[:, [columns.index(name) for name in names]]
    elif any(c in names and c != name for c, name in zip(columns, names, strict=False)):
        raise UserError(
            f"The model gives {some_of(names)}, and {test.where} is read as {some_of(columns)}. "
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
        # One more sample stands for a missing label.
        field.sources, names[""] = np.append(field.sources, NO_LABEL), []
    return Labelling(field, {label: index for index, label in enumerate(names)}, numbers)


def _parsed(splits: Mapping[str, Written]) -> dict[str, list[float]]:
    rows: dict[str, list[float]] = {}
    for labels, where in splits.values():
        rows |= parse_values(labels, where)
    if len(widths := set(map(len, rows.values()))) != 1:
        raise UserError(
            f"The samples have {some_of(sorted(widths)) or 'no'} values. Give each as many."
        )
    return rows


def _values(labels: Iterable[str], values: np.ndarray, scales: Mapping[str, object]) -> Labelling:
    field = Values(values[:, 0] if values.shape[1] == 1 else values, scales, ends_unlabelled=True)
    return Labelling(field, {label: index for index, label in enumerate([*labels, ""])}, {})
