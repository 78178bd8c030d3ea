"""What has been found of a dataset's images, before any is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.images.sources import Source
from stoker.samples.features import Cells
from stoker.samples.left_out import LeftOut
from stoker.tables.table import Record, Table

Placed = tuple[Source, np.ndarray | None]  # A source, and each sample's row in it if they differ.


@dataclass
class Listing:
    """One split, as it was found."""

    where: str
    source: Source
    labels: Sequence[str] | None  # None if the split has no labels.
    bad_lines: list[str] = field(default_factory=list)  # Samples that never became a row.
    rows: np.ndarray | None = None  # Those of `source` that have the `labels`, if not all do.
    groups: Sequence[str] | None = None  # Each sample's cell in `group_column`.
    group_column: str = ""
    folds: Sequence[str] | None = None  # Likewise, in `fold_column`.
    fold_column: str = ""
    label_columns: Sequence[str] = ()
    features: dict[int | str, Cells] = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=LeftOut)
    has_class_folders: bool = False
    is_list: bool = False
    # Those of a list's files, until they are cached.
    paths: list[str] = field(default_factory=list)
    input_rows: list[tuple[Table, Record]] = field(default_factory=list)  # Of a list to predict on.

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def label_names(self) -> list[str]:
        return list(dict.fromkeys(self.labels or ()))


@dataclass
class Found:
    """Each split's images and labels. A function from `Locations` to this is a `reader`."""

    name: str
    splits: dict[str, Listing]
    classes: list[str] | None = None  # Only where the data fixes their order.
    sample_note: str | None = None  # Why a generated sample stands in, and how to get real data.
    class_names: dict[str, str] = field(default_factory=dict)  # For numbered labels, in order.
