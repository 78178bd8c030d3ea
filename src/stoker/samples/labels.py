"""Read labels as people write them: as classes, as tags (multi-label) or as regression values."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np

from stoker.core.errors import UserError, some_of

NO_LABEL = -1
FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*|,[0-9]+)?|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?")
GAP = re.compile(
    r"-+|\u2013|\u2014|\?+|nan|n/?a|n\.a\.|<na>|null|nil|none|missing|unsup|unlabell?ed"
    r"|#[a-z/0]+[!?]|#n/a",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"\A(-?[0-9]+)\.0+\Z")

SEPARATORS = ",;| "


def is_integer(label: str) -> bool:
    """Return True if a label is written as an integer."""
    return re.fullmatch(r"-?[0-9]{1,18}", label) is not None


def is_number(cell: str) -> bool:
    """Return True if a cell contains a number."""
    return _NUMBER.fullmatch(cell) is not None


def marks_a_gap(cell: str) -> bool:
    """Return True if a cell is a placeholder for a missing value, such as `n/a` or `null`."""
    return GAP.fullmatch(cell) is not None


def tag_set(tags: Iterable[str]) -> str:
    """Join any number of tags into one label.

    Each tag is prefixed with a NUL character, which does not occur in text files.
    """
    return "\0" + "\0".join(tags)


def is_tag_set(label: str) -> bool:
    """Return True if a label was made by `tag_set`."""
    return label.startswith("\0")


def tags_in(label: str, separator: str | None = None) -> list[str]:
    """Split a label into its tags. The label may be written as a Python list."""
    if is_tag_set(label) or not separator:
        return [tag for tag in label.split("\0") if tag]
    is_list = label.startswith("[") and label.endswith("]")
    tags = (
        [tag.strip(" '\"") for tag in label[1:-1].split(separator)]
        if is_list
        else label.split(separator)
    )
    return [tag.strip() for tag in tags if tag.strip()]


def label_of_cell(text: str) -> str:
    """Turn a label such as `1.0` into `1`. pandas writes `1.0` if a column has missing values."""
    return _WHOLE_NUMBER.sub(r"\1", text) if "." in text else text


def label_of_value(value: object) -> str:
    """Convert an element of an array to a label string."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_heavily_imbalanced(class_sizes: Sequence[int]) -> bool:
    """Return True if the largest class is at least ten times the size of the smallest."""
    return max(class_sizes) >= 10 * min(class_sizes)


def order_classes(labels: Iterable[str], where: str, advice: str) -> list[str]:
    """Return the distinct classes, sorted numerically if all are integers, or else by name."""
    names = {one_spelling(name) for name in set(labels)}
    if len(names) < 2:
        raise UserError(
            f"Classifying needs two classes or more, and {where} has "
            f"{f'only {names.pop()!r}' if names else 'none'}. {advice}"
        )
    numeric = all(map(is_integer, names))
    return sorted(names, key=lambda name: (int(name) if numeric else 0, name))


def listed(items: Any) -> list[Any]:
    """Return an array, a tensor, a pandas column or any iterable as a list of Python values."""
    return items.tolist() if hasattr(items, "tolist") else list(items)


def as_label(kind: str, row: int, name: Any) -> str:
    """Return a class's name or number as text. `kind` and `row` are for the error message."""
    name = name.item() if getattr(name, "ndim", None) == 0 else name
    if not isinstance(name, str | bytes | int | float) or name != name or name == "":
        raise UserError(f"{kind} is given {name!r:.60} for sample {row}. Give a name or a number.")
    return one_spelling(label_of_value(name))


@dataclass(frozen=True)
class Vocabulary:
    """The ordered class names, and the class index for each way of writing a label."""

    names: list[str]
    numbers: dict[str, int]

    @classmethod
    def of_names(cls, names: Iterable[Any]) -> Self:
        """Number these classes in the given order."""
        unique = [*dict.fromkeys(one_spelling(label_of_value(name)) for name in listed(names))]
        return cls(unique, {name: number for number, name in enumerate(unique)})

    @classmethod
    def of_labels(cls, labels: Iterable[str], where: str, advice: str) -> Self:
        """Number the classes of a training split, as `order_classes` sorts them."""
        return cls.of_names(order_classes(labels, where, advice))

    @classmethod
    def for_field(
        cls, kind: str, labels: list[str], classes: "Sequence[Any] | Self | None"
    ) -> Self:
        """Resolve the `classes` argument of a field, and refuse labels that it lacks."""
        if classes is None:
            return cls.of_labels(labels, f"this field of {kind}", "List them all as `classes`.")
        known = classes if isinstance(classes, Vocabulary) else cls.of_names(classes)
        if unknown := sorted({*labels} - known.numbers.keys()):
            raise UserError(
                f"{kind} is given {some_of(unknown)}, which its `classes` argument does not list. "
                "Add them to `classes`."
            )
        return known

    def renamed(self, named: dict[str, str], order: Sequence[str] | None) -> Self:
        """Return a vocabulary whose classes are renamed by `named` and sorted as in `order`."""
        named = named or dict(zip(self.names, self.names, strict=True))
        if order is not None:
            labels, order = (
                {name: label for label, name in named.items()},
                [*map(one_spelling, order)],
            )
            if sorted(order) != sorted(labels):
                raise UserError(
                    f"data.classes lists {some_of(order)}, and the data has "
                    f"{some_of(labels, 100)}. List each of those once, in the order that you want."
                )
            named = {labels[name]: name for name in order}
        # One file may refer to a class by its name, and another file by its number.
        numbers = {name: number for number, name in enumerate(named.values())}
        return type(self)([*named.values()], numbers | {label: n for n, label in enumerate(named)})

    def numbers_in(self, labels: Iterable[str], split: str, where: str) -> dict[str, int]:
        """Return the class number of each of a split's labels, and refuse unknown labels."""
        numbers = {name: self.numbers.get(one_spelling(name), NO_LABEL) for name in set(labels)}
        if unknown := sorted(name for name, number in numbers.items() if number == NO_LABEL):
            raise UserError(
                f"The {split} split, {where}, has labels that training lacks: "
                f"{some_of(unknown)}. The known classes are {some_of(self.names, 100)}. "
                "Correct the labels, or add training samples for them."
            )
        return numbers


def one_spelling(name: str) -> str:
    """Normalise a name to Unicode's composed form (NFC)."""
    # macOS stores é as two characters.
    return unicodedata.normalize("NFC", name)


def lookalikes(labels: Iterable[str]) -> list[list[str]]:
    """Return the groups of labels that differ only slightly, such as in case or leading zeros.

    Such labels are not merged, because `A` and `a` may be different classes.
    """
    alike: dict[str, list[str]] = {}
    for name in sorted(set(map(one_spelling, labels))):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". ")
        alike.setdefault(re.sub(r"^0+(?=\d)", "", plain), []).append(name)
    return [group for group in alike.values() if len(group) > 1]


@dataclass(frozen=True)
class TagFormat:
    """The format of a multi-label cell: a list of tag names, or a row with a flag for each tag."""

    separator: str | None = None
    has_marks: bool = False

    def tags(self, label: str) -> list[str]:
        if not self.has_marks:
            return tags_in(label, self.separator)
        return [str(place) for place, mark in enumerate(_marks_in(label)) if FLAGS.get(mark)]


def are_rows_of_marks(labels: Iterable[str]) -> bool:
    """Return True if the labels are equally long rows of flags, such as `[0, 1, 0]` or `1 -1 1`."""
    widths, marks, repeats = set(), set(), False
    for row in map(_marks_in, filter(None, labels)):
        widths.add(len(row))
        marks.update(row)
        repeats |= len(set(row)) < len(row)
        if len(widths) > 1 or not are_marks(marks):
            return False
    # Require a repeated value, because a list of tag names would not name a tag twice.
    return repeats


def are_marks(values: Collection[str]) -> bool:
    """Return True if every value means yes or no.

    -1 means no only if 1 is the only other value. Alongside 0, it means something like "unsure".
    """
    return set(values) <= FLAGS.keys() or set(values) <= {"1", "-1"}


def likely_separator(labels: Collection[str]) -> str | None:
    """Return the separator that splits these labels into a few shared tags, or None."""
    for separator in SEPARATORS:
        if not any(separator in label for label in labels):
            continue
        divided = [tags_in(label, separator) for label in labels]
        several = [tags for tags in divided if len(tags) > 1]
        are_known = len(several) >= 2 and all(tag in labels for tags in several for tag in tags)
        if are_known or (len(several) >= 3 and len(labels) > 1.2 * len({*chain(*divided)})):
            return separator
    return None


def separator_of_tags(labels: Collection[str]) -> str | None:
    """Return the separator for labels that are known to be multi-label, or None.

    A space is the last choice, because it may also be part of a tag's name.
    """
    if any(map(is_tag_set, labels)):
        return None
    found = (mark for mark in SEPARATORS if any(mark in label for label in labels))
    return likely_separator(labels) or next(found, None)


class TagTable:
    """A sparse multi-label matrix, which stores the indices of each row's tags."""

    def __init__(self, lengths: np.ndarray, tags: np.ndarray, width: int) -> None:
        self.lengths, self.tags, self.width = lengths, tags, width
        self.starts = lengths.cumsum() - lengths

    @classmethod
    def of_lists(cls, rows: Sequence[Collection[int]], width: int) -> "TagTable":
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(lengths, np.fromiter(chain.from_iterable(rows), np.int32), width)

    @classmethod
    def of_marks(cls, marks: np.ndarray) -> "TagTable":
        return cls(np.count_nonzero(marks, axis=1), marks.nonzero()[1], marks.shape[1])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return these rows as a multi-hot uint8 array, with a 0 or a 1 for every tag."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (lengths.cumsum() - lengths)
        places = np.arange(lengths.sum()) + shifts.repeat(lengths)
        marks = np.zeros((len(rows), self.width), np.uint8)
        marks[np.arange(len(rows)).repeat(lengths), self.tags[places]] = 1
        return marks

    def counts(self, samples: np.ndarray) -> np.ndarray:
        """Count the samples that have each tag, where row `i` stands for `samples[i]` samples."""
        return np.bincount(self.tags, samples.repeat(self.lengths), self.width).astype(np.int64)

    def rarest(self, counts: np.ndarray, if_none: int) -> np.ndarray:
        """Return the tag with the lowest count in each row, or `if_none` for a row with no tags."""
        order = np.argsort(counts, kind="stable")
        ranks, rows = np.full(len(self), self.width), np.arange(len(self)).repeat(self.lengths)
        np.minimum.at(ranks, rows, np.argsort(order)[self.tags])
        return np.append(order, if_none)[ranks]

    def strata(self) -> np.ndarray:
        """Return each row's stratum for a hold-out, which is the row's rarest tag."""
        return self.rarest(np.bincount(self.tags, minlength=self.width), if_none=0)


def _marks_in(label: str) -> list[str]:
    return [
        label_of_cell(mark.rstrip(".")).lower() for mark in re.findall(r"[^\0\s,;|\[\]()]+", label)
    ]


@dataclass(frozen=True)
class ValueTable:
    """Rows of regression targets, in which NaN marks a missing value. Batches use `dtype`."""

    values: np.ndarray
    dtype: type = np.float32

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.values[rows].astype(self.dtype, copy=False)

    @property
    def width(self) -> int:
        return self.values[0].size

    def strata(self) -> np.ndarray:
        """Return each row's stratum for a hold-out, which is the quintile of its first value."""
        first: np.ndarray = self.values.reshape(len(self), -1)[:, 0].astype(self.dtype)
        return np.argsort(np.argsort(first)) * 5 // len(first)


def parse_values(labels: Sequence[str], where: str) -> dict[str, list[float]]:
    """Parse each label into regression targets. A label with several targets may lack some."""
    rows = {label: label.split("\0")[is_tag_set(label) :] for label in labels if label}
    cells = [cell for row in rows.values() for cell in _without_gaps(row)]
    if odd := [repr(cell) for cell in cells if not is_number(cell)]:
        raise UserError(
            f"data.targets=values needs numbers, and {where} has {some_of(odd, 5)}. Fix them, "
            "or leave them out with data.ignore_labels."
        )
    if odd := [cell for cell in cells if re.search(r",\d{3}$", cell)]:
        raise UserError(
            f"In {where}, {odd[0]} could be read in two ways: with a decimal comma or with a "
            "thousands separator. Write it with no comma."
        )
    return {
        label: [float(cell.replace(",", ".")) if is_number(cell) else np.nan for cell in row]
        for label, row in rows.items()
    }


def value_scales(values: np.ndarray, counts: np.ndarray | None = None) -> dict[str, list[float]]:
    """Return each column's mean and standard deviation, with the rows weighted by `counts`."""
    values = values.reshape(len(values), -1).astype(np.float64)
    weights = ~np.isnan(values) * (1 if counts is None else counts[:, None])
    if not (known := weights.any(axis=0)).all():
        raise UserError(
            f"No training sample has a value for target {known.argmin() + 1} of {len(known)}. Fill "
            "in that column, or leave it out of data.label_column."
        )
    mean = np.average(np.nan_to_num(values), axis=0, weights=weights)
    std = np.sqrt(np.average(np.nan_to_num(values - mean) ** 2, axis=0, weights=weights))
    return {"value_mean": mean.tolist(), "value_std": np.where(std > 0, std, 1).tolist()}


def needs_float64(value_mean: Sequence[float], value_std: Sequence[float]) -> bool:
    """Return True if the values are so far from zero that float32 would lose their differences."""
    return any(abs(mean) > 1000 * std for mean, std in zip(value_mean, value_std, strict=True))


def value_table(values: np.ndarray, scales: Mapping[str, Any]) -> ValueTable:
    """Return a `ValueTable` that uses float64 if the `scales` require it, and float32 otherwise."""
    is_far = "value_mean" in scales and needs_float64(scales["value_mean"], scales["value_std"])
    return ValueTable(values, np.float64 if is_far else np.float32)


def _without_gaps(row: list[str]) -> list[str]:
    """Drop a row's missing cells. If all are missing, keep them so that the row is refused."""
    return [cell for cell in row if cell and not marks_a_gap(cell)] or row


def as_text(cell: Any) -> str:
    """Convert a JSON or Parquet value to the text that a CSV cell would contain."""
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape").strip()
    return "" if cell is None or cell != cell else str(cell).strip()
