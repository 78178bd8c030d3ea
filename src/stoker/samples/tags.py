"""Tags: the ways in which people write them, and a table of them that holds only those set."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stoker.samples.labels import FLAGS, is_tag_set, label_of_cell, tags_in

SEPARATORS = ",;| "


@dataclass(frozen=True)
class TagFormat:
    """How a label lists its tags: by name, or as a row with a mark for every tag."""

    separator: str | None = None
    has_marks: bool = False

    def tags(self, label: str) -> list[str]:
        if not self.has_marks:
            return tags_in(label, self.separator)
        return [str(place) for place, mark in enumerate(_marks_in(label)) if FLAGS.get(mark)]


def are_rows_of_marks(labels: Iterable[str]) -> bool:
    """Whether every label is a row such as `[0, 1, 0]` or `1 -1 1`, and all are equally long."""
    widths, marks, repeats = set(), set(), False
    for row in map(_marks_in, filter(None, labels)):
        widths.add(len(row))
        marks.update(row)
        repeats |= len(set(row)) < len(row)
        if len(widths) > 1 or not are_marks(marks):
            return False
    return repeats  # A list of tags has no cause to name one twice.


def are_marks(values: Collection[str]) -> bool:
    """Whether these all mean yes or no. Beside 0, a -1 means something else, such as "unsure"."""
    return set(values) <= FLAGS.keys() or set(values) <= {"1", "-1"}


def likely_separator(labels: Collection[str]) -> str | None:
    """The mark that divides these labels into a few tags that they share, if one does."""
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
    """For labels that are known to be tags. Only a space may as well be a part of one."""
    if any(map(is_tag_set, labels)):
        return None
    found = (mark for mark in SEPARATORS if any(mark in label for label in labels))
    return likely_separator(labels) or next(found, None)


class TagTable:
    """Rows of tags, stored as the numbers of those that are set."""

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
        """These rows as a batch has them, with a 0 or a 1 for every tag."""
        lengths = self.lengths[rows]
        shifts = self.starts[rows] - (lengths.cumsum() - lengths)
        places = np.arange(lengths.sum()) + shifts.repeat(lengths)
        marks = np.zeros((len(rows), self.width), np.uint8)
        marks[np.arange(len(rows)).repeat(lengths), self.tags[places]] = 1
        return marks

    def counts(self, samples: np.ndarray) -> np.ndarray:
        """How many samples have each tag, where each row stands for so many `samples`."""
        return np.bincount(self.tags, samples.repeat(self.lengths), self.width).astype(np.int64)

    def rarest(self, counts: np.ndarray, if_none: int) -> np.ndarray:
        """Each row's tag of the lowest count."""
        order = np.argsort(counts, kind="stable")
        ranks, rows = np.full(len(self), self.width), np.arange(len(self)).repeat(self.lengths)
        np.minimum.at(ranks, rows, np.argsort(order)[self.tags])
        return np.append(order, if_none)[ranks]

    def strata(self) -> np.ndarray:
        """For a hold-out, a row counts as its rarest tag."""
        return self.rarest(np.bincount(self.tags, minlength=self.width), if_none=0)


def _marks_in(label: str) -> list[str]:
    return [
        label_of_cell(mark.rstrip(".")).lower() for mark in re.findall(r"[^\0\s,;|\[\]()]+", label)
    ]
