"""One split as a reader lists it, with its labels as they were written."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

import numpy as np

from stoker.hashing import digest_of
from stoker.samples.features import Cells
from stoker.samples.origin import Origin


@dataclass(kw_only=True)
class Part:
    """The columns of one split. Each array has an entry for every sample, used or not."""

    where: str
    # The hash of each sample's inputs. None leaves that to the fields.
    digests: np.ndarray | None = None
    # A hash of each sample's cell in `group_column`, or 0 if the cell is empty.
    groups: np.ndarray | None = None
    group_column: str = ""
    # Each sample's number in `fold_column`, or else -1.
    folds: np.ndarray | None = None
    fold_column: str = ""
    fold_numbers: Sequence[int] = ()

    codes: np.ndarray  # Each sample's label, as a place in `labels`.
    labels: list[str]  # An empty one means that there is none.
    name: Callable[[int], str]  # A sample's path, or its text.
    label_columns: Sequence[str] = ()  # Their names, if the samples come with a header.
    features: dict[int | str, Cells] = field(default_factory=dict)  # By the columns' names.
    labels_from: Literal["folders", "first words", ""] = ""
    inner_folders: list[str] = field(default_factory=list)  # Those inside its class folders.
    used: np.ndarray | None = None  # Whether each sample is, once any has been left out.
    whole_counts: dict[str, int] | None = None  # Of a stream, whose arrays hold only its start.
    # A digest of what these arrays lack: the rest of a stream, or an array of tags or values.
    further: str = ""

    def identify(self, digests: np.ndarray) -> None:
        """Set the samples' hashes. A sample that has no group becomes a group by itself."""
        self.digests = digests
        if self.groups is not None and not self.groups.all():
            self.groups = np.where(self.groups == 0, digests, self.groups)

    def origin(self) -> Origin:
        """Return the columns that `Samples` keep."""
        return Origin(
            **{k.name: vars(self)[k.name] for k in fields(Origin) if k.name in vars(self)}
        )

    def digest(self) -> str:
        """That of the samples in their order, with their targets, groups and folds."""
        columns: tuple[object, ...] = self.digests, self.codes, self.groups, self.folds, self.used
        columns += tuple(part for cells in self.features.values() for part in cells)
        return digest_of(*columns, "\n".join(self.labels), self.label_columns, self.further)

    def rows(self) -> np.ndarray:
        """Those of the samples that are used."""
        return np.arange(len(self.codes)) if self.used is None else np.flatnonzero(self.used)

    def of_used(self, values: np.ndarray) -> np.ndarray:
        return values if self.used is None else values[self.used]

    def counts(self) -> dict[str, int]:
        """How many of the used samples have each label."""
        if self.whole_counts is not None:
            return self.whole_counts
        counts = np.bincount(self.of_used(self.codes), minlength=len(self.labels)).tolist()
        return {label: count for label, count in zip(self.labels, counts, strict=True) if count}

    def leave_out(self, rows: np.ndarray | list[int]) -> None:
        if len(rows):
            self.used = np.ones(len(self.codes), bool) if self.used is None else self.used
            self.used[rows] = False


def coded(labels: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each label as a place in a list of the different ones, and that list."""
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(places.__getitem__, labels), np.int32, len(labels)), list(places)


def feature_cells(names: list[int | str], rows: Iterable[Sequence[str]]) -> dict[int | str, Cells]:
    """From each sample's cells to the columns of these names."""
    columns = [*zip(*rows, strict=True)] if names else []
    return {name: Cells(*coded(cells)) for name, cells in zip(names, columns, strict=False)}
