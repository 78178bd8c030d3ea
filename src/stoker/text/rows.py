"""Cut a file into rows of cells, for each kind of file. Nothing here knows what a cell means."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import UserError
from stoker.textfile import MAX_RECORD, Lines

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


class Row(NamedTuple):
    """One row of a table, before its columns are chosen."""

    line: int
    cells: Sequence[Any]
    problem: str | None = None


@dataclass(frozen=True)
class Dialect:
    """How a delimited file divides and quotes its cells."""

    delimiter: str  # A space stands for lines of `label text`, and nothing for whole lines.
    width: int = 0  # The cells of a row, or 0 while that is unknown.
    quotes_all: bool = False  # As R writes it.


def delimited_rows(lines: Lines, dialect: Dialect) -> Iterator[Row]:
    """The rows of a delimited file."""
    delimiter = dialect.delimiter
    for line in lines:
        number, text = lines.number, line.rstrip("\n")
        if delimiter in ("", " "):
            row = Row(number, _label_and_text(text) if delimiter else [text])
        elif '"' in text and len(delimiter) == 1:
            row = _row_with_quotes(line, lines, dialect)
        else:
            row = Row(number, text.split(delimiter))
        if "".join(row.cells).strip(" \t\x1a"):  # Excel writes an empty row as its delimiters.
            yield row


def json_rows(lines: Lines, keys: Sequence[str] | None) -> Iterator[Row]:
    """With no `keys`, a row's one cell is the whole object."""
    for line in lines:
        if not line.strip():
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield Row(lines.number, [record] if keys is None else [record.get(k) for k in keys])
        else:
            yield Row(lines.number, [], "it is not a JSON object")


def parquet_rows(path: Path, columns: Sequence[str] | None) -> Iterator[Row]:
    """With no `columns`, a row's one cell is a dict of them all."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(
            f'{path} is Parquet, which needs an extra: python -m pip install -e ".[parquet]"'
        ) from error
    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(256, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield Row(number, [record[name] for name in columns] if columns else [record])
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {error}. Check that it is whole.") from error


def first_rows(rows: Iterator[Row]) -> list[Row]:
    """Enough rows to tell a file's format from."""
    taken, length = [], 0
    for row in islice(rows, 2000):
        taken.append(row)
        if (length := length + len(str(row.cells))) > 4 * MAX_RECORD:
            break
    return taken


def _label_and_text(line: str) -> list[str]:
    label, text, *_ = [*line.split(None, 1), "", ""]
    return [label, text]


def _row_with_quotes(line: str, lines: Lines, dialect: Dialect) -> Row:
    """In a TSV, a quote may be plain text (GLUE) or enclose a cell (Excel, pandas)."""
    number, delimiter = lines.number, dialect.delimiter
    plain = line.rstrip("\n").split(delimiter)
    is_csv = delimiter in ",;"
    may_be_plain = not is_csv and dialect.width in (0, len(plain))
    opens = any(cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell) for cell in plain)
    if delimiter == "\t" and not opens:
        return Row(number, [_unquoted(cell, dialect.quotes_all) for cell in plain])

    taken: list[str] = []

    def continued() -> Iterator[str]:
        yield line
        length = len(line)
        for following in lines:
            taken.append(following)
            if may_be_plain and following.count(delimiter) + 1 == len(plain) > 1:
                return  # Each line is a whole row, so the quote was text.
            if (length := length + len(following)) > MAX_RECORD:
                raise lines.too_long(number)
            yield following

    for escape in (None, "\\") if '\\"' in line else (None,):  # Spark escapes with a backslash.
        try:
            cells = next(csv.reader(continued(), _csv_dialect(delimiter, escape)))
            swallows_cells = may_be_plain and len(cells) < dialect.width
            if not swallows_cells and not (taken and dialect.width and any(cells[dialect.width :])):
                return Row(number, cells)
        except csv.Error:
            pass
        lines.put_back(taken)
        taken.clear()
    unclosed = is_csv and any(c.startswith('"') and c.count('"') % 2 for c in plain)
    return Row(number, plain, "a quote is never closed" if unclosed else None)


def _unquoted(cell: str, always: bool) -> str:
    """Writers that quote only where they must leave `"Hello"` to mean itself."""
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted and (always or '""' in quoted[1]) else cell


@cache
def _csv_dialect(delimiter: str, escape: str | None) -> Any:
    options: Any = {"delimiter": delimiter, "escapechar": escape}
    return csv.reader([], strict=True, skipinitialspace=True, **options).dialect
