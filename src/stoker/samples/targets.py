"""From labels as they were written to what a model learns: classes, tags or values."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from stoker.errors import UserError, some_of
from stoker.samples.labels import (
    NO_LABEL,
    is_number,
    is_tag_set,
    label_numbers,
    one_spelling,
    order_classes,
    tags_in,
)

Kind = Literal["auto", "classes", "tags", "values"]


@dataclass(frozen=True)
class Targets:
    """Each label's number. That is its class, or for tags and values its row of `table`."""

    kind: str
    classes: list[str]  # The names of the classes or of the tags.
    numbers: dict[str, int]
    table: np.ndarray | None = None  # 0 or 1 for each tag, or the values.
    tag_numbers: dict[str, int] = field(default_factory=dict)  # Each tag's, as it is written.

    def of(self, labels: np.ndarray) -> np.ndarray:
        """What a batch holds for samples of these label numbers."""
        return labels if self.table is None else self.table[labels]


def kind_of(labels: Iterable[str], typed: Kind, separator: str | None, where: str) -> str:
    """What `data.targets` comes to. Lists, and columns of 0 and 1 that overlap, are tags."""
    sets = [label for label in labels if is_tag_set(label)]
    if typed == "auto" and (separator or any(map(tags_in, sets))):
        return "tags"
    if typed in ("auto", "classes") and sets:
        raise UserError(
            f"In {where}, some samples have several labels or none, and a classifier needs one. "
            "Mend those rows, name one column with data.label_column, or pass data.targets=tags."
        )
    return "classes" if typed == "auto" else typed


def read_targets(
    kind: str,
    labels: dict[str, tuple[list[str], str]],
    separator: str | None,
    class_names: Callable[[list[str]], dict[str, str]],
) -> Targets:
    """`labels` holds each split's labels and its place. `class_names` may name and order them."""
    if kind == "values":
        return _values(labels)
    parts = {
        split: {label: tags_in(label, separator) if kind == "tags" else [label] for label in own}
        for split, (own, _) in labels.items()
    }
    names = {split: {n for tags in own.values() for n in tags if n} for split, own in parts.items()}
    advice = "Check data.label_column. If that is one class's folder, give the folder above it."
    order = order_classes(names["train"], labels["train"][1], advice)
    named = class_names(order)
    order = list(named) or order
    numbers = {"": NO_LABEL}
    for split, (_, where) in labels.items():
        numbers |= label_numbers(names[split], order, split, where)
    classes = list(named.values()) or order
    if kind == "classes":
        return Targets(kind, classes, numbers)
    tags_of = {label: tags for own in parts.values() for label, tags in own.items()}
    return replace(_tags(classes, numbers, tags_of), tag_numbers=numbers)


def targets_of_model(
    kind: str,
    classes: list[str],
    known: dict[str, int],
    labels: list[str],
    where: str,
    separator: str | None,
) -> Targets:
    """For new samples, whose labels have to be among those that are `known` to a model."""
    if not any(labels):
        return Targets(kind, classes, {"": NO_LABEL})
    if kind == "values":
        return _values({"test": (labels, where)})
    tags_of = {label: tags_in(label, separator) if kind == "tags" else [label] for label in labels}
    numbers = {n: known.get(one_spelling(n), NO_LABEL) for own in tags_of.values() for n in own}
    strange = [name for name, number in numbers.items() if name and number == NO_LABEL]
    label_numbers(strange, classes, "test", where)  # It refuses them by name.
    return _tags(classes, numbers, tags_of) if kind == "tags" else Targets(kind, classes, numbers)


def value_scales(values: np.ndarray, counts: np.ndarray | None = None) -> dict[str, list[float]]:
    """The mean and deviation of each column, where each row stands for `counts` samples."""
    values = values.reshape(len(values), -1).astype(np.float64)
    mean = np.average(values, axis=0, weights=counts)
    std = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=counts))
    return {"value_mean": mean.tolist(), "value_std": np.where(std > 0, std, 1).tolist()}


def rarest_tags(table: np.ndarray, tag_counts: np.ndarray) -> np.ndarray:
    """Each row's rarest tag. Rows that have none get a number of their own."""
    order = np.argsort(tag_counts, kind="stable")
    return np.where(table.any(axis=1), order[table[:, order].argmax(axis=1)], len(order))


def _tags(classes: list[str], numbers: dict[str, int], tags_of: dict[str, list[str]]) -> Targets:
    table = np.zeros((len(tags_of), len(classes)), np.uint8)
    for row, tags in enumerate(tags_of.values()):
        table[row, [numbers[tag] for tag in tags]] = 1
    return Targets("tags", classes, {label: row for row, label in enumerate(tags_of)}, table)


def _values(labels: dict[str, tuple[list[str], str]]) -> Targets:
    rows: dict[str, list[float]] = {}
    for own, where in labels.values():
        cells = {label: label.split("\0")[is_tag_set(label) :] for label in own if label}
        if odd := [repr(cell) for row in cells.values() for cell in row if not is_number(cell)]:
            raise UserError(
                f"data.targets=values needs numbers, and {where} has {some_of(odd, 5)}. Mend them, "
                "or leave them out with data.ignore_labels."
            )
        if odd := [cell for row in cells.values() for cell in row if re.search(r",\d{3}$", cell)]:
            raise UserError(
                f"In {where}, {odd[0]} could be read in two ways. Write it with no comma."
            )
        rows |= {label: [float(c.replace(",", ".")) for c in row] for label, row in cells.items()}
    if len(widths := set(map(len, rows.values()))) != 1:
        raise UserError(
            f"The samples have {some_of(sorted(widths)) or 'no'} values. Give each as many."
        )
    rows[""] = [np.nan] * min(widths)
    table = np.array(list(rows.values()), np.float32)
    numbers = {label: row for row, label in enumerate(rows)}
    return Targets("values", [], numbers, table[:, 0] if widths == {1} else table)
