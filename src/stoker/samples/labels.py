"""From the labels that people wrote to numbered classes."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stoker.errors import UserError, some_of

NO_LABEL = -1
FLAGS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no"), False)
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*|,[0-9]+)?|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?")
GAP = re.compile(
    r"-+|\u2013|\u2014|\?+|nan|n/?a|n\.a\.|<na>|null|nil|none|missing|unsup|unlabell?ed"
    r"|#[a-z/0]+[!?]|#n/a",
    re.IGNORECASE,
)
_WHOLE_NUMBER = re.compile(r"\A(-?[0-9]+)\.0+\Z")


def is_integer(label: str) -> bool:
    """Whether a label is written as a whole number."""
    return re.fullmatch(r"-?[0-9]{1,18}", label) is not None


def is_number(cell: str) -> bool:
    """Whether a cell holds a number."""
    return _NUMBER.fullmatch(cell) is not None


def marks_a_gap(cell: str) -> bool:
    """Whether a cell holds what people and programs write where they have no label."""
    return GAP.fullmatch(cell) is not None


def tag_set(tags: Iterable[str]) -> str:
    """Several tags, or none, as one label. Each follows a NUL, which no text file holds."""
    return "\0" + "\0".join(tags)


def is_tag_set(label: str) -> bool:
    """Whether a label was made by `tag_set`."""
    return label.startswith("\0")


def tags_in(label: str, separator: str | None = None) -> list[str]:
    """The tags of a label. In a cell they may be written as Python writes a list."""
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
    """pandas writes 1 as 1.0, in a column that has a gap."""
    return _WHOLE_NUMBER.sub(r"\1", text) if "." in text else text


def label_of_value(value: object) -> str:
    """An array's element as a label."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def is_heavily_imbalanced(class_sizes: Sequence[int]) -> bool:
    """Whether the largest class is ten times the smallest, or more."""
    return max(class_sizes) >= 10 * min(class_sizes)


def order_classes(labels: Iterable[str], where: str, advice: str) -> list[str]:
    """The training split's classes, in order of number if all are numbers, and else of name."""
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
    """The classes in their order, and the class number of each way in which a label is written."""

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
                f"{kind} is given {some_of(unknown)}, which its `classes` lack. Add them."
            )
        return known

    def renamed(self, named: dict[str, str], order: Sequence[str] | None) -> Self:
        """Give the classes the names in `named`, if it has any, and then put them in `order`."""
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
        # One file may have a class's name where another has its number.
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
    """A name in Unicode's composed form."""
    return unicodedata.normalize("NFC", name)  # macOS stores é as two characters.


def lookalikes(labels: Iterable[str]) -> list[list[str]]:
    """Groups of labels that differ only slightly. They stay apart, as `A` and `a` can be two."""
    alike: dict[str, list[str]] = {}
    for name in sorted(set(map(one_spelling, labels))):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". ")
        alike.setdefault(re.sub(r"^0+(?=\d)", "", plain), []).append(name)
    return [group for group in alike.values() if len(group) > 1]
