"""A file whose format is known, and the records in it."""

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stoker.errors import UserError
from stoker.labels import label_of_cell
from stoker.layout import split_named
from stoker.text.rows import Dialect, Row, delimited_rows, json_rows, parquet_rows
from stoker.textfile import MAX_RECORD, Lines, first_bytes, open_lines

NO_LABEL_PROBLEM = "it has no label"
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Record(NamedTuple):
    """One text, or pair of texts, with its label."""

    line: int
    text: str
    pair: str | None
    label: str  # Empty if the table has no labels.
    problem: str | None = None

    def shown(self) -> str:
        return self.text if self.pair is None else f"{self.text} | {self.pair}"


class Columns(NamedTuple):
    """The number of the column that has each role."""

    text: int
    pair: int | None
    label: int | None
    split: int | None


@dataclass(frozen=True)
class Table:
    """A file, and all that is needed to read its records."""

    path: Path
    kind: Literal["delimited", "jsonl", "parquet"]
    names: tuple[str, ...]  # Of the columns; empty if there is no header.
    columns: Columns
    encoding: str | None = None
    dialect: Dialect | None = None
    first_line: int = 1  # Titles and the header come before it.
    only: str | None = None  # The split whose rows to take, if there is a column of splits.

    def describe(self) -> str:
        form = {"jsonl": f"JSON Lines, {self.encoding}", "parquet": "Parquet"}.get(self.kind)
        if self.dialect:
            mark = self.dialect.delimiter
            name = {value: key for key, value in DELIMITERS.items()}.get(mark, repr(mark))
            header = f"a header, data from line {self.first_line}" if self.names else "no header"
            form = f"{f'{name}-separated' if mark else 'lines'}, {self.encoding}, {header}"
        found = [
            f"{role} in {repr(self.names[at]) if self.names else f'column {at}'}"
            for role, at in self.columns._asdict().items()
            if at is not None
        ]
        return f"{self.path.name}: {form}; {', '.join(found)}"

    def where(self, line: int) -> str:
        return f"{self.path}, {'row' if self.kind == 'parquet' else 'line'} {line}"

    def can_seek(self) -> bool:
        return self.kind != "parquet" and first_bytes(self.path, 2) != b"\x1f\x8b"


class Reader:
    """A table's records, from its start or from a `position` that an earlier reader gave."""

    def __init__(self, table: Table, position: int = 0) -> None:
        self.table = table
        self._lines: Lines | None = None
        self.records = self._records(position)

    def position(self) -> int | None:
        """Where the next record starts, unless this reader has had to look beyond it."""
        lines = self._lines
        return lines.file.tell() if lines and not lines.put_aside else None

    def close(self) -> None:
        self.records.close()

    def _records(self, position: int) -> Generator[Record, None, None]:
        table = self.table
        if table.kind == "parquet":  # Only the columns that are needed are read.
            used = [at for at in table.columns if at is not None]
            places: Any = [None if at is None else used.index(at) for at in table.columns]
            rows = parquet_rows(table.path, [table.names[at] for at in used])
            yield from _records(table, Columns(*places), rows)
            return
        with open_lines(table.path, table.encoding) as self._lines:
            if position:
                self._lines.file.seek(position)
            else:
                for _ in range(table.first_line - 1):
                    next(self._lines, None)
            if table.dialect:
                rows = _whole_rows(table, table.dialect, self._lines)
            else:
                rows = json_rows(self._lines, table.names)
            yield from _records(table, table.columns, rows)


def as_text(cell: Any) -> str:
    """A JSON or Parquet value as a CSV would hold it."""
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape").strip()
    return "" if cell is None or cell != cell else str(cell).strip()


def as_label(cell: Any) -> str:
    """A cell as a label."""
    return label_of_cell(as_text(cell).removeprefix("__label__"))


def _whole_rows(table: Table, dialect: Dialect, lines: Lines) -> Iterator[Row]:
    names, width = list(table.names), dialect.width
    for row in delimited_rows(lines, dialect):
        cells = row.cells
        if len(cells) != width and not row.problem:
            if len(cells) == width - 1 == table.columns.label:
                row = Row(row.line, [*cells, ""])
            elif len(cells) < width or "".join(cells[width:]).strip():
                count = f"{len(cells)} cell{'s' * (len(cells) > 1)}"
                row = Row(row.line, cells, f"it has {count} where other rows have {width}")
        # Files that were joined repeat their header.
        if not names or cells[0].strip() != names[0] or [c.strip() for c in cells] != names:
            yield row


def _records(table: Table, columns: Columns, rows: Iterator[Row]) -> Iterator[Record]:
    for line, cells, problem in rows:
        if table.only:
            split = None if problem or columns.split is None else as_text(cells[columns.split])
            named = split and split_named(split)
            if (named or "train") != table.only:  # Bad rows are reported once, with training's.
                continue
            if not named and not problem:
                problem = f"its split, {split!r}, is not train, val or test"
        if problem:
            yield Record(line, "", None, "", problem)
            continue
        text = as_text(cells[columns.text])
        pair = None if columns.pair is None else as_text(cells[columns.pair])
        label = "" if columns.label is None else as_label(cells[columns.label])
        if not text or pair == "":
            problem = "it has no text"
        elif not label and columns.label is not None:
            problem = NO_LABEL_PROBLEM
        elif text.startswith("__label__"):
            problem = "it has more than one label"
        elif not table.dialect:
            if len(text) + len(pair or "") > MAX_RECORD:
                raise UserError(
                    f"{table.where(line)}, is over the limit of {MAX_RECORD:,} characters. "
                    "Shorten the text."
                )
            problem = _typed_problem(cells, columns, f"{text}{pair}{label}")
        yield Record(line, text, pair, label, problem)


def _typed_problem(cells: Sequence[Any], columns: Columns, joined: str) -> str | None:
    """What can go wrong only in JSON and Parquet."""
    if any(at is not None and isinstance(cells[at], list | dict) for at in columns):
        return "its text or label is a list or an object"
    if not joined.isascii() and _HALF_CHARACTER.search(joined):
        return "it holds a broken Unicode character"
    return None
