"""The label fields, for classification, multi-label classification and regression."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from stoker.core.errors import UserError
from stoker.core.host import Host
from stoker.samples.field import FixedField, StoredValues, Workload
from stoker.samples.labels import (
    NO_LABEL,
    TagTable,
    ValueTable,
    Vocabulary,
    as_label,
    listed,
    value_scales,
    value_table,
)


class Labels(FixedField):
    """The base class of `Classes`, `Tags` and `Values`.

    Each sample has a number. For `Classes`, the number is the class index. For `Tags` and `Values`,
    it is an index into `table`.
    """

    sources: np.ndarray
    # True if a hold-out takes the same fraction of each class, tag or range of values.
    is_stratified = True

    def __init__(
        self,
        numbers: np.ndarray,
        kind: str,
        classes: Sequence[str] = (),
        table: TagTable | ValueTable | None = None,
    ) -> None:
        super().__init__(numbers)
        self.kind, self.classes, self.table = kind, list(classes), table

    @property
    def numbers(self) -> np.ndarray:
        """The class index of each sample, or its index into the table of tags or values."""
        return self.of_samples(self.sources)

    def taken(self, indices: np.ndarray) -> Self:
        """Return a field whose sample `i` has the label of this field's sample `indices[i]`."""
        field = copy.copy(self)
        field.sources, field.rows = self.numbers[indices], None
        return field

    def values_of(self, numbers: np.ndarray) -> np.ndarray:
        """Return the batch's labels for samples that have these numbers."""
        return numbers if self.table is None else self.table[numbers]

    def read(self, source: int) -> np.ndarray:
        return self.values_of(np.array([source]))[0]

    def batch(self, values: StoredValues, rng: np.random.Generator) -> torch.Tensor:
        return torch.from_numpy(self.values_of(self.sources[values.rows]))

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 0, is_cheap=True)

    def exact_values(self, rows: np.ndarray) -> np.ndarray | None:
        """Return these samples' regression targets in float64, or None for classes and tags."""
        return self.table.values[self.numbers[rows]] if isinstance(self.table, ValueTable) else None

    def strata(self) -> np.ndarray:
        """Return each sample's stratum. A hold-out takes the same fraction of every stratum."""
        if not self.is_stratified:
            return np.zeros_like(self.numbers)
        return self.numbers.clip(0) if self.table is None else self.table.strata()[self.numbers]

    def class_counts(self, counts: np.ndarray) -> list[int]:
        """Return the size of each class or tag, if `counts[n]` samples have the number `n`."""
        if isinstance(self.table, TagTable):
            return self.table.counts(counts).tolist()
        return counts.tolist() if self.table is None else []

    def facts(self, counts: np.ndarray) -> dict[str, Any]:
        """Return the label statistics that a network or a module may take as arguments.

        `counts[n]` is the number of training samples that have the number `n`.
        """
        sizes = self.class_counts(counts)
        facts: dict[str, Any] = {"num_classes": len(self.classes), "class_counts": sizes}
        if isinstance(self.table, TagTable):
            facts["tag_shares"] = (sizes / counts.sum()).tolist()
        elif self.table is not None:
            used = np.flatnonzero(counts)
            facts |= value_scales(self.table.values[used], counts[used])
        # The network has one output for each tag or regression target.
        if self.table is not None:
            width = self.table.width
            facts |= {"target_kind": self.kind, "num_classes": width, "num_outputs": width}
        return {name: value for name, value in facts.items() if value}

    def hashed_parts(self) -> list[Any]:
        """Return everything that a hash of these labels has to cover."""
        if isinstance(self.table, TagTable):
            return [self.classes, self.numbers, self.table.lengths, self.table.tags]
        table = self.table
        return [self.classes, self.numbers if table is None else table.values[self.numbers]]


def unlabelled(count: int, kind: str = "classes", classes: Sequence[str] = ()) -> Labels:
    """Return a label field for samples that are only predicted on."""
    return Labels(np.full(count, NO_LABEL), kind, classes)


class Classes(Labels):
    """A field with one class for each sample. A batch holds indices into `classes`.

    Args:
        names: For each sample, the name or the number of its class.
        classes: The order of the classes. By default they are sorted by name, or by number. Pass
            the training split's `classes` to number a validation split in the same way.

    Example:
        >>> fields.Classes(["cat", "dog", "cat"]).classes
        ['cat', 'dog']
    """

    def __init__(
        self, names: Iterable[Any], classes: Sequence[Any] | Vocabulary | None = None
    ) -> None:
        labels = [as_label("Classes", row, name) for row, name in enumerate(listed(names))]
        known = Vocabulary.for_field("Classes", labels, classes)
        numbers = np.fromiter(map(known.numbers.__getitem__, labels), np.int64, len(labels))
        super().__init__(numbers, "classes", known.names)


class Tags(Labels):
    """A field for multi-label classification. A batch holds a 0 or a 1 for each of `classes`.

    Args:
        lists: For each sample, a list of the names of its tags.
        classes: The order of the tags. By default they are sorted.

    Example:
        >>> fields.Tags([["indoor", "night"], [], ["night"]]).classes
        ['indoor', 'night']
    """

    def __init__(
        self, lists: Iterable[Any], classes: Sequence[Any] | Vocabulary | None = None
    ) -> None:
        rows = []
        for row, tags in enumerate(listed(lists)):
            if isinstance(tags, str) or not isinstance(tags, Iterable):
                raise UserError(f"Tags is given {tags!r:.60} for sample {row}. Give it a list.")
            rows.append([as_label("Tags", row, tag) for tag in listed(tags)])
            if len(set(rows[-1])) < len(rows[-1]) and set(rows[-1]) <= {"0", "1", "-1"}:
                raise UserError(
                    f"Tags is given a row of marks (0 or 1) for sample {row}. Pass the names or "
                    "indices of the tags that are set, such as numpy.flatnonzero(row)."
                )
        known = Vocabulary.for_field("Tags", [tag for tags in rows for tag in tags], classes)
        numbers = [sorted({known.numbers[tag] for tag in tags}) for tags in rows]
        table = TagTable.of_lists(numbers, len(known.names))
        super().__init__(np.arange(len(rows)), "tags", known.names, table)

    @staticmethod
    def from_matrix(is_set: np.ndarray) -> Labels:
        """Return a field from a Boolean array of shape (samples, tags). Tags are named 0, 1, 2."""
        names = [*map(str, range(is_set.shape[1]))]
        return Labels(np.arange(len(is_set)), "tags", names, TagTable.of_marks(is_set))


class Values(Labels):
    """A field of regression targets: a number, or a row of numbers, for each sample.

    Args:
        values: The targets. Within a row, NaN marks a missing value.
        scales: The `value_mean` and `value_std` of the training split, which decide whether
            batches need float64. By default they are measured on `values`.
        ends_unlabelled: Add one last sample that has only NaN, to stand for a missing label.

    Example:
        >>> fields.Values([[1.5, 20.0], [0.7, float("nan")]])
    """

    def __init__(
        self, values: Any, scales: Mapping[str, Any] | None = None, ends_unlabelled: bool = False
    ) -> None:
        try:
            table = np.array(values if isinstance(values, np.ndarray) else listed(values), float)
        except (TypeError, ValueError) as error:
            raise UserError(f"Values needs numbers, in rows of one length: {error}") from error
        rows = table.reshape(len(table), table[:1].size)
        if (is_bad := np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)).any():
            raise UserError(
                f"Values is given NaN or infinity for sample {is_bad.argmax()}. Fill it in, or "
                "leave that sample out."
            )
        if scales is None:
            scales = value_scales(table) if len(table) else {}
        if ends_unlabelled:
            table = np.concatenate([table, np.full((1, *table.shape[1:]), np.nan)])
        super().__init__(np.arange(len(table)), "values", table=value_table(table, scales))
