"""From what a reader found to numbered classes and the splits that are trained on."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np

from stoker.console import log
from stoker.errors import UserError, some_of
from stoker.images.pixels import Pixels
from stoker.images.sources import Found, Listing

NO_LABEL = -1


@dataclass(frozen=True)
class Split:
    """Row `i` of a split is image `rows[i]` of `pixels`, and has the label `labels[i]`."""

    pixels: Pixels
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, kept: np.ndarray) -> "Split":
        return Split(self.pixels, self.rows[kept], self.labels[kept])

    def name(self, index: int) -> str:
        """The path of the image that a batch's `index` refers to."""
        return self.pixels.source.name(self.rows[index])


def find_classes(found: Found) -> list[str]:
    """The training split's classes, in order of number if all are numbers, and else of name."""
    train = found.splits["train"]
    names = {_one_spelling(name) for name in set(train.labels or ())}
    if len(names) < 2:
        raise UserError(
            f"Classifying needs two classes or more, and {train.where} has "
            f"{f'only {names.pop()!r}' if names else 'none'}. If that is one class's folder, "
            "give the folder above it."
        )
    _warn_of_lookalikes(names)
    if found.classes:
        return found.classes
    numeric = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names)
    return sorted(names, key=lambda name: (int(name) if numeric else 0, name))


def number_labels(listing: Listing, classes: list[str], split: str) -> np.ndarray:
    if listing.labels is None:
        return np.full(len(listing.source), NO_LABEL, np.int64)
    known = {name: number for number, name in enumerate(classes)}
    numbers = {name: known.get(_one_spelling(name)) for name in set(listing.labels)}
    if unknown := sorted(name for name, number in numbers.items() if number is None):
        raise UserError(
            f"The {split} split, {listing.where}, has labels that training lacks: "
            f"{some_of(unknown)}. The known classes are {some_of(classes, 100)}. "
            "Correct the labels, or add training images for them."
        )
    return np.array([numbers[name] for name in listing.labels], np.int64)


def _warn_of_lookalikes(names: set[str]) -> None:
    """They stay apart, since `A` and `a` can be two classes, but a slip is more likely."""
    alike: dict[str, list[str]] = {}
    for name in sorted(names):
        plain = unicodedata.normalize("NFKC", name).casefold().strip(". ")
        alike.setdefault(re.sub(r"^0+(?=\d)", "", plain), []).append(name)
    if groups := [" and ".join(map(repr, group)) for group in alike.values() if len(group) > 1]:
        log.warning(f"These count as separate classes: {some_of(groups)}. Rename any that are one.")


def _one_spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores é as two characters.
