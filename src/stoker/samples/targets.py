"""From labels as they were written to what a model learns: classes, tags or values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from stoker.errors import UserError, some_of
from stoker.samples.labels import (
    NO_LABEL,
    is_tag_set,
    label_numbers,
    one_spelling,
    order_classes,
    tags_in,
)
from stoker.samples.tags import TagFormat, TagTable
from stoker.samples.values import ValueTable, parse_values, value_scales, value_table

Kind = Literal["auto", "classes", "tags", "values"]
Labels = dict[str, tuple[list[str], str]]  # For each split: its different labels, and its place.


@dataclass(frozen=True)
class Targets:
    """Each label's number. That is its class, or for tags and values its row of `table`."""

    kind: str
    classes: list[str]  # The names of the classes or of the tags.
    numbers: dict[str, int]
    table: TagTable | ValueTable | None = None
    tag_numbers: dict[str, int] = field(default_factory=dict)  # Each tag's, as it is written.
    is_stratified: bool = True  # Whether a hold-out takes its share of each class, tag or range.

    def of(self, labels: np.ndarray) -> np.ndarray:
        """What a batch holds for samples of these label numbers."""
        return labels if self.table is None else self.table[labels]

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A hold-out takes its share of the samples that have each of these numbers."""
        if not self.is_stratified:
            return np.zeros_like(labels)
        return labels.clip(0) if self.table is None else self.table.strata()[labels]

    def class_counts(self, counts: np.ndarray) -> list[int]:
        """The size of each class or tag, where `counts` samples have each label number."""
        if isinstance(self.table, TagTable):
            return self.table.counts(counts).tolist()
        return counts.tolist() if self.table is None else []

    def model_facts(self, counts: np.ndarray) -> dict[str, Any]:
        """What a network and a module are told of training labels that have these `counts`."""
        sizes = self.class_counts(counts)
        facts: dict[str, Any] = {"num_classes": len(self.classes), "class_counts": sizes}
        if isinstance(self.table, TagTable):
            facts["tag_shares"] = (sizes / counts.sum()).tolist()
        elif self.table is not None:
            used = np.flatnonzero(counts)
            facts |= value_scales(self.table.values[used], counts[used])
        if self.table is not None:  # To a network, each tag and each value is one output.
            width = self.table.width
            facts |= {"target_kind": self.kind, "num_classes": width, "num_outputs": width}
        return {name: value for name, value in facts.items() if value}

    def contents(self, labels: np.ndarray) -> list[Any]:
        """All that a digest of the samples with these label numbers has to cover."""
        if isinstance(self.table, TagTable):
            return [self.classes, labels, self.table.lengths, self.table.tags]
        return [self.classes, labels if self.table is None else self.table.values[labels]]


def kind_of(labels: Iterable[str], typed: Kind, tags: TagFormat, where: str) -> str:
    """What `data.targets` comes to. Lists, and columns of 0 and 1 that overlap, are tags."""
    sets = [label for label in labels if is_tag_set(label)]
    if typed == "auto" and (tags.separator or tags.has_marks or any(map(tags_in, sets))):
        return "tags"
    if typed in ("auto", "classes") and sets:
        raise UserError(
            f"In {where}, some samples have several labels or none, and a classifier needs one. "
            "Mend those rows, name one column with data.label_column, or pass data.targets=tags."
        )
    return "classes" if typed == "auto" else typed


def read_targets(
    kind: str,
    labels: Labels,
    tags: TagFormat,
    class_names: Callable[[list[str]], dict[str, str]] | None = None,
    order: Sequence[str] | None = None,
) -> Targets:
    """`class_names` may name and order training's labels. `order` is that of `data.classes`."""
    if kind == "values":
        numbers, values = _values(labels)
        scales = value_scales(values[[numbers[label] for label in labels["train"][0]]])
        return Targets(kind, [], numbers, value_table(values, scales))
    parts = {
        split: {label: tags.tags(label) if kind == "tags" else [label] for label in different}
        for split, (different, _) in labels.items()
    }
    written = {
        split: {n for row in part.values() for n in row if n} for split, part in parts.items()
    }
    advice = "Check data.label_column. If that is one class's folder, give the folder above it."
    found = order_classes(written["train"], labels["train"][1], advice)
    named = class_names(found) if class_names else {}
    names = _in_order(named or dict(zip(found, found, strict=True)), order)
    # A file may have a class's name where another has its number.
    known = {name: number for number, name in enumerate(names.values())}
    known |= {label: number for number, label in enumerate(names)}
    numbers = {"": NO_LABEL}
    for split, (_, where) in labels.items():
        numbers |= _numbers(written[split], known, list(names.values()), split, where)
    if kind == "classes":
        return Targets(kind, list(names.values()), numbers)
    tags_of = {label: row for part in parts.values() for label, row in part.items()}
    return _tags(list(names.values()), numbers, tags_of)


def tags_or_classes_of_model(
    kind: str,
    classes: list[str],
    known: dict[str, int],
    labels: list[str],
    where: str,
    tags: TagFormat,
) -> Targets:
    """For new samples, whose labels have to be among those that are `known` to a model."""
    tags_of = {label: tags.tags(label) if kind == "tags" else [label] for label in labels}
    written = {name for row in tags_of.values() for name in row if name}
    numbers = {"": NO_LABEL} | _numbers(written, known, classes, "test", where)
    return _tags(classes, numbers, tags_of) if kind == "tags" else Targets(kind, classes, numbers)


def values_of_model(
    names: list[str], facts: dict[str, Any], labels: list[str], columns: Sequence[str], where: str
) -> Targets:
    """For new samples. Columns that have the `names` of the model's values go by those."""
    numbers, values = _values({"test": (labels, where)})
    if values[0].size != len(names):
        raise UserError(
            f"The model gives {len(names)} values, and {where} has {values[0].size} a sample. "
            "Name its columns with data.label_column."
        )
    if len(names) > 1 and set(columns) == set(names):
        values = values[:, [columns.index(name) for name in names]]
    elif any(c in names and c != name for c, name in zip(columns, names, strict=False)):
        raise UserError(
            f"The model gives {some_of(names)}, and {where} is read as {some_of(columns)}. "
            "List the columns in the model's order with data.label_column."
        )
    return Targets("values", [], numbers, value_table(values, facts))


def _in_order(names: dict[str, str], order: Sequence[str] | None) -> dict[str, str]:
    if order is None:
        return names
    labels, order = {name: label for label, name in names.items()}, [*map(one_spelling, order)]
    if sorted(order) != sorted(labels):
        raise UserError(
            f"data.classes lists {some_of(order)}, and the data has {some_of(labels, 100)}. "
            "List each of those once, in the order that you want."
        )
    return {labels[name]: name for name in order}


def _numbers(
    written: set[str], known: dict[str, int], classes: list[str], split: str, where: str
) -> dict[str, int]:
    numbers = {label: known.get(one_spelling(label), NO_LABEL) for label in written}
    unknown = [label for label, number in numbers.items() if number == NO_LABEL]
    label_numbers(unknown, classes, split, where)  # It refuses them by name.
    return numbers


def _tags(classes: list[str], numbers: dict[str, int], tags_of: dict[str, list[str]]) -> Targets:
    rows = [sorted({numbers[tag] for tag in tags}) for tags in tags_of.values()]
    places = {label: row for row, label in enumerate(tags_of)}
    return Targets("tags", classes, places, TagTable.of_lists(rows, len(classes)), numbers)


def _values(labels: Labels) -> tuple[dict[str, int], np.ndarray]:
    """Each label's row, and the rows."""
    rows: dict[str, list[float]] = {}
    for different, where in labels.values():
        rows |= parse_values(different, where)
    if len(widths := set(map(len, rows.values()))) != 1:
        raise UserError(
            f"The samples have {some_of(sorted(widths)) or 'no'} values. Give each as many."
        )
    rows[""] = [np.nan] * min(widths)
    values = np.array(list(rows.values()), np.float64)
    return {label: row for row, label in enumerate(rows)}, values[:, 0] if widths == {1} else values
