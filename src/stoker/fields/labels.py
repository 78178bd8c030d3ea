"""The fields that a model learns: a class, several tags, or numbers."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.errors import UserError, some_of
from stoker.fields.field import FixedField, StoredValues
from stoker.loading.host import Host
from stoker.loading.settings import Workload
from stoker.samples.labels import NO_LABEL, label_of_value, one_spelling, order_classes
from stoker.samples.tags import TagTable
from stoker.samples.targets import Targets
from stoker.samples.values import ValueTable, value_scales, value_table


class Labels(FixedField):
    """Each sample has a number, which is its class or else its row in a table of the `targets`."""

    sources: np.ndarray

    def __init__(self, numbers: np.ndarray, targets: Targets) -> None:
        super().__init__(numbers)
        self.targets = targets

    def read(self, source: int) -> np.ndarray:
        return self.targets.of(np.array([source]))[0]

    def batch(self, values: StoredValues, rng: np.random.Generator) -> torch.Tensor:
        return torch.from_numpy(self.targets.of(self.sources[values.rows]))

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 0, is_cheap=True)

    def exact_values(self, rows: np.ndarray) -> np.ndarray | None:
        """These samples' values with all their digits, or None for classes and tags."""
        table = self.targets.table
        return table.values[self.numbers[rows]] if isinstance(table, ValueTable) else None

    @property
    def numbers(self) -> np.ndarray:
        """Each sample's class, or its row in the table of tags or values."""
        return self.of_samples(self.sources)


def unlabelled(count: int, kind: str = "classes", classes: Sequence[str] = ()) -> Labels:
    """For samples that are only predicted on."""
    return Labels(np.full(count, NO_LABEL), Targets(kind, list(classes), {}))


class Classes(Labels):
    """A name or a number for each sample. A batch has its place in `classes`.

    The classes are in order of name, or of number. Give `classes` for another order, or to number
    a validation split as its training split is numbered.
    """

    def __init__(self, names: Iterable[Any], classes: Sequence[Any] | None = None) -> None:
        labels = [as_label("Classes", row, name) for row, name in enumerate(listed(names))]
        known = numbered("Classes", labels, classes)
        numbers = np.fromiter(map(known.__getitem__, labels), np.int64, len(labels))
        super().__init__(numbers, Targets("classes", list(known), known))


class Tags(Labels):
    """A list of names for each sample. A batch has a 0 or a 1 for each of `classes`."""

    def __init__(self, lists: Iterable[Any], classes: Sequence[Any] | None = None) -> None:
        rows = []
        for row, tags in enumerate(listed(lists)):
            if isinstance(tags, str) or not isinstance(tags, Iterable):
                raise UserError(f"Tags is given {tags!r:.60} for sample {row}. Give it a list.")
            rows.append([as_label("Tags", row, tag) for tag in listed(tags)])
            if len(set(rows[-1])) < len(rows[-1]) and set(rows[-1]) <= {"0", "1", "-1"}:
                raise UserError(
                    f"Tags is given a row of marks for sample {row}. Give it the names of the "
                    "tags that are set, such as numpy.flatnonzero(row)."
                )
        known = numbered("Tags", [tag for tags in rows for tag in tags], classes)
        numbers = [sorted({known[tag] for tag in tags}) for tags in rows]
        table = TagTable.of_lists(numbers, len(known))
        super().__init__(np.arange(len(rows)), Targets("tags", list(known), {}, table, known))


class Values(Labels):
    """A number, or a row of numbers, for each sample. Within a row, NaN is a gap."""

    def __init__(self, values: Any) -> None:
        try:
            table = np.array(listed(values), np.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"Values needs numbers, in rows of one length: {error}") from error
        rows = table.reshape(len(table), table[:1].size)
        if (is_bad := np.isinf(rows).any(axis=1) | np.isnan(rows).all(axis=1)).any():
            raise UserError(
                f"Values is given NaN or infinity for sample {is_bad.argmax()}. Fill it in, or "
                "leave that sample out."
            )
        scales = value_scales(table) if len(table) else {}
        super().__init__(
            np.arange(len(table)), Targets("values", [], {}, value_table(table, scales))
        )


def listed(items: Any) -> list[Any]:
    """Arrays, tensors and pandas' columns as lists of Python's own values."""
    return items.tolist() if hasattr(items, "tolist") else list(items)


def as_label(kind: str, row: int, name: Any) -> str:
    """A name or a number as text. `kind` and `row` are for the error."""
    name = name.item() if isinstance(name, np.generic | torch.Tensor) else name
    if not isinstance(name, str | bytes | int | float) or name != name or name == "":
        raise UserError(f"{kind} is given {name!r:.60} for sample {row}. Give a name or a number.")
    return one_spelling(label_of_value(name))


def numbered(kind: str, labels: list[str], classes: Sequence[Any] | None) -> dict[str, int]:
    """The number of each class."""
    if classes is None:
        names = order_classes(labels, f"this field of {kind}", "List them all as `classes`.")
    else:
        names = [one_spelling(label_of_value(name)) for name in listed(classes)]
    if unknown := sorted({*labels} - {*names}):
        raise UserError(f"{kind} is given {some_of(unknown)}, which its `classes` lack. Add them.")
    return {name: number for number, name in enumerate(dict.fromkeys(names))}
