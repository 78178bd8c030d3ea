"""One pass over a split's tables, which finds its labels, its bad rows and where its pieces start.

A piece is a few hundred records in a row. Workers read pieces independently of each other.
"""

import os
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from stoker.console import progress_bar
from stoker.errors import UserError
from stoker.loading.cache import Entry, change_times, entry_name, fingerprint
from stoker.loading.worker import working_on
from stoker.text.table import NO_LABEL_PROBLEM, Reader, Record, Table

READER_VERSION = 2  # Raise this when a change to reading alters any record.
PIECE_RECORDS, PIECE_CHARACTERS = 512, 250_000
MAX_CLASSES = 100_000
MAX_LISTED_FAULTS = 1000

# Opens or builds a cache entry from (name, arrays, expected bytes, notes).
Store = Callable[[str, Callable[[], Iterator[np.ndarray]], int, dict[str, Any]], Entry]


class Piece(NamedTuple):
    """A stretch of a table's records, which is read in one go."""

    table: int
    position: int | None  # For a `Reader`. None in a file that can only be read from its start.
    skip: int  # The good records before it in its table.
    first_row: int  # In the split.
    rows: int


class Scan:
    """One pass over a split's tables: its labels, its faults, and where its pieces start."""

    def __init__(self, tables: list[Table], store: Store) -> None:
        stats = [table.path.stat() for table in tables]
        stamps = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
        self.key = fingerprint(READER_VERSION, PIECE_RECORDS, tables, stamps)
        self.version = fingerprint(self.key, change_times(table.path for table in tables))
        self.file_bytes = sum(stat.st_size for stat in stats)
        notes: dict[str, Any] = {"pieces": [], "faults": [], "fault_count": 0, "unlabelled": 0}
        entry = store(
            entry_name("labels", [(table.path, table.only) for table in tables], self.version),
            lambda: _scan(tables, notes),
            self.file_bytes // 10,
            notes,
        )
        self.entry, self.tables = entry, tables  # Each row's label, as a place in `names`.
        self.counts: dict[str, int] = entry.notes["counts"]  # Of each label.
        self.names = list(self.counts)
        self.faults: list[str] = entry.notes["faults"]
        self.fault_count: int = entry.notes["fault_count"]
        self.unlabelled: int = entry.notes["unlabelled"]  # The faults that are a missing label.
        self.pieces = Pieces(tables, [Piece(*piece) for piece in entry.notes["pieces"]])

    def __len__(self) -> int:
        return int(self.entry.offsets[-1])

    @property
    def where(self) -> str:
        more = f" and {len(self.tables) - 1:,} more files" if len(self.tables) > 1 else ""
        return f"{self.tables[0].path}{more}"


@dataclass
class Pieces:
    """Reads a split's records, piece by piece."""

    tables: list[Table]
    pieces: list[Piece]
    # By process and thread: a reader in mid-file, its table, and the records that it has given.
    _open: dict[tuple[int, int], tuple[Iterator[Record], int, int]] = field(default_factory=dict)
    _latest: tuple[int, Sequence[Record]] = (-1, ())

    def __len__(self) -> int:
        return len(self.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pieces, (self.tables, self.pieces)

    def read(self, number: int) -> list[Record]:
        piece = self.pieces[number]
        table = self.tables[piece.table]
        working_on(f"{table.path}, from record {piece.skip + 1}")
        if piece.position is not None:
            with closing(Reader(table, piece.position)) as reader:
                records = list(islice(_good(reader), piece.rows))
        else:
            me = os.getpid(), threading.get_ident()
            rest, at, given = self._open.pop(me, (iter(()), -1, 0))
            if at != piece.table or given > piece.skip:
                rest, given = _good(Reader(table)), 0
            records = list(islice(rest, piece.skip - given, piece.skip - given + piece.rows))
            self._open[me] = rest, piece.table, piece.skip + piece.rows
        if len(records) != piece.rows:
            raise changed(table)
        return records

    def record(self, row: int) -> Record:
        number = bisect_right(self.pieces, row, key=lambda piece: piece.first_row) - 1
        if self._latest[0] != number:  # Rows are mostly asked for in order.
            self._latest = number, self.read(number)
        return self._latest[1][row - self.pieces[number].first_row]

    def spread(self, wanted: int) -> Iterator[tuple[int, Record]]:
        """About this many (row, record), from all over the split."""
        count = min(len(self), max(16, wanted // PIECE_RECORDS))
        for number in np.linspace(0, len(self) - 1, count).round().astype(int):
            yield from enumerate(
                self.read(number)[: -(-wanted // count)], self.pieces[number].first_row
            )
        self.close()

    def close(self) -> None:
        self._open.clear()


def changed(table: Table) -> UserError:
    """The error for a file that no longer matches its scan."""
    return UserError(f"{table.path} changed while it was being read. Run the command again.")


def _good(reader: Reader) -> Iterator[Record]:
    with closing(reader):
        yield from (record for record in reader.records if not record.problem)


def _scan(tables: list[Table], notes: dict[str, Any]) -> Iterator[np.ndarray]:
    codes: dict[str, int] = {}
    notes["counts"], row = Counter(), 0
    with progress_bar("reading", None, unit=" rows", unit_scale=True) as bar:
        for number, table in enumerate(tables):
            skip = 0
            for position, labels in _labels_by_piece(table, notes):
                notes["pieces"].append(Piece(number, position, skip, row, len(labels)))
                yield np.array([codes.setdefault(label, len(codes)) for label in labels], np.int32)
                skip, row = skip + len(labels), row + len(labels)
                notes["counts"].update(labels)
                bar.update(len(labels))
                if len(codes) > MAX_CLASSES:
                    raise UserError(
                        f"{table.path} has more than {MAX_CLASSES:,} different labels, such as "
                        f"{labels[-1][:60]!r}. Choose the right column with data.label_column."
                    )


def _labels_by_piece(table: Table, notes: dict[str, Any]) -> Iterator[tuple[int | None, list[str]]]:
    can_seek = table.can_seek()
    position: int | None = 0 if can_seek else None
    labels: list[str] = []
    characters = 0
    with closing(Reader(table)) as reader:
        for line, text, pair, label, problem in reader.records:
            if problem:
                notes["fault_count"] += 1
                notes["unlabelled"] += problem == NO_LABEL_PROBLEM
                if len(notes["faults"]) < MAX_LISTED_FAULTS:
                    notes["faults"].append(f"{table.where(line)}: {problem}")
                continue
            labels.append(label)
            characters += len(text) + len(pair or "")
            if len(labels) >= PIECE_RECORDS or characters >= PIECE_CHARACTERS:
                following = reader.position() if can_seek else None
                if following or not can_seek:
                    yield position, labels
                    position, labels, characters = following, [], 0
    if labels:
        yield position, labels
