"""From what a reader found to numbered classes and the splits that are trained on."""

from dataclasses import dataclass

import numpy as np

from stoker.images.pixels import Pixels
from stoker.images.sources import Found, Listing
from stoker.labels import NO_LABEL, label_numbers, order_classes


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
    """The class names, in the order of their numbers."""
    train = found.splits["train"]
    advice = "If that is one class's folder, give the folder above it."
    ordered = order_classes(train.labels or (), train.where, advice)
    return found.classes or ordered


def number_labels(listing: Listing, classes: list[str], split: str) -> np.ndarray:
    """The class number of each of a split's images."""
    if listing.labels is None:
        return np.full(len(listing.source), NO_LABEL, np.int64)
    numbers = label_numbers(listing.labels, classes, split, listing.where)
    return np.array([numbers[name] for name in listing.labels], np.int64)
