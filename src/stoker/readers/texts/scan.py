"""Scan a split's tables once, to find the labels, the bad rows and the start of each piece.

A piece is a few hundred consecutive records. Workers read pieces independently of each other.
"""

import os
import threading
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry
from stoker.cache.stamps import stamp
from stoker.core.console import progress_bar
from stoker.core.errors import UserError
from stoker.core.hashing import hash_of
from stoker.core.parallel import working_on
from stoker.readers.labelling import Part, feature_cells
from stoker.readers.tables.table import Reader, Table
from stoker.samples.info import LeftOut, Omission, Record, fold_numbers, group_hashes
from stoker.text.field import Texts

# Increase this when a change to the reading code alters any record.
READER_VERSION = 4
PIECE_RECORDS, PIECE_CHARACTERS = 512, 250_000
MAX_CLASSES = 100_000
# At most this many left-out rows are listed by name. The rest are only counted.
MAX_LISTED = 100_000

# This byte never occurs in UTF-8 text.
_BETWEEN_PAIR = b"\xff"


class Piece(NamedTuple):
    """A run of consecutive records in a table, which is read as a unit."""

    table: int
    # The position at which a `Reader` starts. None if the file is not seekable.
    position: int | None
    # The number of good records before this piece in its table.
    skip: int
    # The index of the piece's first record in the split.
    first_row: int
    rows: int
    # The content hash of the piece's texts, which shows if the file has changed since the scan.
    texts: int


class Scan(Texts):
    """The result of a pass over a split's tables: labels, bad rows and the start of each piece."""

    _kept: Entry | None = None

    def __init__(self, tables: list[Table], cache: Cache) -> None:
        paths = [path for table in tables for path in table.paths()]
        version = hash_of(READER_VERSION, PIECE_RECORDS, tables, stamp(paths))
        self.file_bytes = sum(map(os.path.getsize, paths))
        notes: dict[str, Any] = {}
        entry = cache.open(
            Key("labels", [(table.path, table.only) for table in tables], version),
            lambda: _scan(tables, notes),
            self.file_bytes // 3,
            notes,
        )
        self.tables, notes = tables, entry.notes
        self.entry = entry
        # The content hash of `columns`.
        self.digest: str = notes["digest"]
        # The fold numbers that occur in the fold column.
        self.folds: list[int] = notes["folds"]
        # The number of records with each label.
        self.counts: dict[str, int] = notes["counts"]
        self.left_out = LeftOut(Counter(notes["left_out"]), [Omission(*o) for o in notes["listed"]])
        self.doubts: list[str] = notes["doubts"]
        self.pieces = Pieces(tables, [Piece(*piece) for piece in notes["pieces"]])

        first, more = tables[0], f" and {len(tables) - 1:,} more files" if tables[1:] else ""
        self.where = str(first.path.parent) if first.files else f"{first.path}{more}"
        self.has_pairs = first.columns.pair is not None

    def __len__(self) -> int:
        return self.columns.shape[1]

    def label_names(self) -> list[str]:
        return list(self.counts)

    def __getitem__(self, row: Any) -> Any:
        if self._kept is None:
            return self.pieces.record(row)
        text, between, pair = self._kept[row].tobytes().partition(_BETWEEN_PAIR)
        return Record(row, text.decode(), pair.decode() if between else None, "")

    def piece_count(self) -> int:
        return len(self.pieces)

    def piece(self, number: int) -> list[Record]:
        return self.pieces.read(number)

    def texts_digest(self) -> str:
        return hash_of([piece.texts for piece in self.pieces.pieces])

    def size(self) -> int:
        return self.file_bytes

    def keep(self, cache: Cache) -> None:
        """Copy the texts into the cache, so that reports stay correct if the table is edited."""

        def arrays() -> Iterator[np.ndarray]:
            for number in range(len(self.pieces)):
                for _, text, pair, *_ in self.pieces.read(number):
                    parts = [text] if pair is None else [text, pair]
                    yield np.frombuffer(_BETWEEN_PAIR.join(map(str.encode, parts)), np.uint8)

        self._kept = cache.open(Key("texts", self.where, self.texts_digest()), arrays, self.size())
        self.pieces.close()

    @property
    def columns(self) -> np.ndarray:
        """An array with one entry per record in each of its rows.

        The rows are the label (an index into `counts`), the content hash, and the group and fold if
        the table has them.
        """
        return self.entry.values.view(np.uint64).reshape(-1, _width(self.tables)).T

    def part(self, limit: int | None = None) -> Part:
        """Return this split's `Part` for the manifest. `limit` keeps only the first rows."""
        first, (codes, digests, *others) = self.tables[0], self.columns[:, :limit]
        part = Part(
            where=self.where,
            digests=digests,
            codes=codes.view(np.int64),
            labels=self.label_names(),
            name=self._text,
            label_columns=first.label_columns(),
            whole_counts=dict(self.counts) if limit else None,
            further=self.digest,
        )
        if first.columns.group is not None:
            part.groups, part.group_column = others[0], first.column_key(first.columns.group)
        if first.columns.fold is not None:
            part.folds, part.fold_numbers = others[-1].view(np.int64), self.folds
            part.fold_column = first.column_key(first.columns.fold)
        if names := first.feature_columns():
            records = (r for number in range(len(self.pieces)) for r in self.pieces.read(number))
            part.features = feature_cells(names, (record.features for record in records))
            self.pieces.close()
        if first.files:
            part.labels_from = "folders"
        elif first.dialect and first.dialect.delimiter == " ":
            part.labels_from = "first words"
        return part

    def _text(self, row: int) -> str:
        return self.pieces.record(row).shown()


@dataclass
class Pieces:
    """A reader of a split's records, one piece at a time."""

    tables: list[Table]
    pieces: list[Piece]
    # For each process and thread: an open reader, its table's index, and the number of records that
    # it has returned.
    _open: dict[tuple[int, int], tuple[Iterator[Record], int, int]] = field(default_factory=dict)
    _latest: tuple[int, Sequence[Record]] = (-1, ())

    def __len__(self) -> int:
        return len(self.pieces)

    def __reduce__(self) -> tuple[type["Pieces"], tuple[list[Table], list[Piece]]]:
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
        if len(records) != piece.rows or xxh3_64_intdigest(digests_of(records).data) != piece.texts:
            raise changed(table)
        return records

    def record(self, row: int) -> Record:
        number = bisect_right(self.pieces, row, key=lambda piece: piece.first_row) - 1
        # Keep the latest piece, because rows are mostly requested in order.
        if self._latest[0] != number:
            self._latest = number, self.read(number)
        return self._latest[1][row - self.pieces[number].first_row]

    def spread(self, wanted: int) -> Iterator[tuple[int, Record]]:
        """Yield about `wanted` pairs of (index, record), spread across the whole split."""
        pieces = min(len(self), max(16, wanted // PIECE_RECORDS))
        for number in np.linspace(0, len(self) - 1, pieces).round().astype(int):
            yield from enumerate(
                self.read(number)[: -(-wanted // pieces)], self.pieces[number].first_row
            )
        self.close()

    def close(self) -> None:
        self._open.clear()


def changed(table: Table) -> UserError:
    """Return the error for a file that no longer matches its scan."""
    return UserError(f"{table.path} changed while it was being read. Run the command again.")


def digests_of(records: Sequence[Record]) -> np.ndarray:
    """Return the content hash of each record's text, or pair of texts."""
    texts = map(str.encode, map(Record.shown, records))
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(records))


def _width(tables: list[Table]) -> int:
    columns = tables[0].columns
    return 2 + (columns.group is not None) + (columns.fold is not None)


def _good(reader: Reader) -> Iterator[Record]:
    with closing(reader):
        yield from (record for record in reader.records if not record.problem)


def _scan(tables: list[Table], notes: dict[str, Any]) -> Iterator[np.ndarray]:
    codes: dict[str, int] = defaultdict(count().__next__)
    counts, left_out, row = Counter[str](), LeftOut(limit=MAX_LISTED), 0
    digest, folds = xxh3_128(), set[int]()
    notes |= {"pieces": [], "doubts": []}
    with progress_bar("reading", None, unit=" rows", unit_scale=True) as bar:
        for number, table in enumerate(tables):
            skip = 0
            for position, records in _by_piece(table, left_out, notes["doubts"]):
                keys = digests_of(records)
                piece = Piece(
                    number, position, skip, row, len(records), xxh3_64_intdigest(keys.data)
                )
                notes["pieces"].append(piece)
                _, _, _, labels, _, _, groups, fold_cells, _ = zip(*records, strict=True)
                columns = [np.fromiter(map(codes.__getitem__, labels), np.uint64), keys]
                if tables[0].columns.group is not None:
                    columns.append(group_hashes(groups, keys))
                if tables[0].columns.fold is not None:
                    numbers = fold_numbers(fold_cells)
                    folds.update(numbers[numbers >= 0].tolist())
                    columns.append(numbers.view(np.uint64))
                digest.update((rows := np.stack(columns, axis=1)).data)
                yield rows
                skip, row = skip + len(records), row + len(records)
                counts.update(labels)
                bar.update(len(records))
                if len(codes) > MAX_CLASSES and table.targets in ("auto", "classes"):
                    raise UserError(
                        f"{table.path} has more than {MAX_CLASSES:,} different labels, such as "
                        f"{labels[-1][:60]!r}. Choose the right column with data.label_column, or "
                        "pass data.targets=tags or values."
                    )
    notes |= {"counts": counts, "left_out": left_out.counts, "listed": left_out.listed}
    notes |= {"digest": digest.hexdigest(), "folds": sorted(folds)}


def _by_piece(
    table: Table, left_out: LeftOut, doubts: list[str]
) -> Iterator[tuple[int | None, list[Record]]]:
    can_seek = table.can_seek()
    position: int | None = 0 if can_seek else None
    records: list[Record] = []
    characters = 0
    with closing(Reader(table)) as reader:
        for record in reader.records:
            if record.problem:
                left_out.add_row(table.where(record.line), record.problem)
                continue
            records.append(record)
            characters += len(record.text) + len(record.pair or "")
            if len(records) >= PIECE_RECORDS or characters >= PIECE_CHARACTERS:
                following = reader.position() if can_seek else None
                if following or not can_seek:
                    yield position, records
                    position, records, characters = following, [], 0
        doubts += reader.doubts()
    if records:
        yield position, records
