"""Cut a file into lines and into rows of cells. Nothing here knows what a cell means.

Python's `csv` cuts the cells, a line at a time. DuckDB and pyarrow each silently misread some
ordinary files, such as a TSV whose texts hold quotes, and cannot start in mid-file.
"""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from stoker.core.errors import UserError, library, some_of
from stoker.samples.labels import label_of_value, tag_set

MAX_RECORD = 1_000_000  # Characters.
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_BYTE_ORDER_MARKS = {  # UTF-32's come first, as one of them starts with one of UTF-16's.
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = (
    "Save it as UTF-8, or name its encoding, such as data.encoding=gb18030 (Chinese), "
    "data.encoding=cp1252 (Western) or data.encoding=utf-16-le."
)

FASTTEXT = "__label__"
SAMPLE_ROWS = 2000
_BLANK = " \t\x1a"
csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))


class Lines:
    """A file's lines, with no byte-order mark and with `\\n` for every line ending."""

    def __init__(self, path: Path, file: IO[str], encoding: str) -> None:
        self.path, self.file, self.encoding = path, file, encoding
        self.number = 0  # Of the latest line.
        self.put_aside: list[str] = []

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        line = self.put_aside.pop() if self.put_aside else self.file.readline(MAX_RECORD + 2)
        if not line:
            raise StopIteration
        self.number += 1
        if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
            raise self._garbled(line)
        if len(line) > MAX_RECORD + 1:
            raise self.too_long(self.number)
        return line.lstrip("\ufeff") or next(self)  # Files that were joined have a mark each.

    def put_back(self, lines: list[str]) -> None:
        self.put_aside += reversed(lines)
        self.number -= len(lines)

    def too_long(self, number: int) -> UserError:
        return UserError(
            f"{self.path}, line {number}, starts a record of over {MAX_RECORD:,} characters, which "
            "is the limit. Put one record on a line, close any open quote, or shorten the text."
        )

    def _garbled(self, line: str) -> UserError:
        seen = " It holds a NUL." if "\0" in line else ""
        where = f"{self.path}, line {self.number},"
        return UserError(f"{where} is not {self.encoding} text. {_ADVICE}{seen}")


@contextmanager
def open_lines(path: Path, encoding: str | None = None) -> Iterator[Lines]:
    """Decode with the encoding of the byte-order mark, or else `encoding`, or else UTF-8."""
    try:
        opener: Any = gzip.open if first_bytes(path, 2) == b"\x1f\x8b" else open
        with opener(path, "rb") as file:
            encoding = _encoding(path, file.read(512), encoding or "utf-8")
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            yield Lines(path, file, encoding)
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text. {_ADVICE}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from error


def read_text(path: Path, encoding: str | None = None) -> str:
    """The whole of a small text file."""
    with open_lines(path, encoding) as lines:
        return "".join(lines)


def first_bytes(path: Path, count: int) -> bytes:
    """The first bytes of a file."""
    try:
        with open(path, "rb") as file:
            return file.read(count)
    except OSError as error:
        raise _unreadable(path, error) from error


def _encoding(path: Path, head: bytes, given: str) -> str:
    if head.startswith(_ARCHIVES) or head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(
            f"{path} is an archive or an old workbook. Unpack it, or save it as CSV or .xlsx."
        )
    try:
        "".encode(given)
    except LookupError as error:
        raise UserError(f"data.encoding={given} is not a known encoding. {_ADVICE}") from error
    marked = (name for marks, name in _BYTE_ORDER_MARKS.items() if head.startswith(marks))
    return next(marked, given)


def _unreadable(path: Path, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"{path} cannot be read: {cause}. Check that it is whole, and readable.")


class Row(NamedTuple):
    """One row of a table, before its columns are chosen."""

    line: int
    cells: Sequence[Any]
    problem: str | None = None

    def is_blank(self) -> bool:
        """Excel writes an empty row as its delimiters."""
        return not "".join(self.cells).strip(_BLANK)


@dataclass(frozen=True)
class Dialect:
    """How a delimited file divides and quotes its cells."""

    delimiter: str  # A space stands for lines of `label text`, and nothing for whole lines.
    width: int = 0  # The cells of a row, or 0 while that is unknown.
    quotes_all: bool = False  # As R writes it.
    quote: str = '"'
    # With a space, the lines are `path label ...`, and a path runs up to a suffix like this.
    path_end: str | None = None


def delimited_rows(lines: Lines, dialect: Dialect, blanks: bool = False) -> Iterator[Row]:
    """The rows of a delimited file. An empty line is one only in a file of whole lines."""
    delimiter, quote, is_one_column = dialect.delimiter, dialect.quote, dialect.width == 1
    may_quote = bool(quote) and len(delimiter) == 1 and delimiter != " "
    nothing = _BLANK + delimiter + (quote if may_quote and delimiter != "\t" else "")
    for line in lines:
        number, text = lines.number, line.rstrip("\n")
        if may_quote and quote in text:
            row = _row_with_quotes(line, lines, dialect)
        elif delimiter == " ":
            row = Row(
                number, _fields(text, dialect.path_end) if dialect.path_end else _labelled(text)
            )
        else:
            row = Row(number, text.split(delimiter) if delimiter else [text])
        if is_one_column and any(row.cells[1:]) and lines.number == number:
            row = Row(number, [text])  # A file of one column has no need to quote its commas.
        if text.strip(nothing) or not row.is_blank() or (blanks and (text or not delimiter)):
            yield row


def json_rows(lines: Lines, keys: Sequence[str] | None) -> Iterator[Row]:
    """The rows of JSON Lines. With no `keys`, a row's one cell is the whole object."""
    for line in lines:
        if line.strip():
            try:
                yield _json_row(lines.number, json.loads(line, strict=False), keys)
            except (ValueError, RecursionError):
                yield _json_row(lines.number, None, keys)


def json_array_rows(lines: Lines, keys: Sequence[str] | None) -> Iterator[Row]:
    """The same for one array of objects, which has to be read whole."""
    try:
        records = json.loads(lines.file.read().lstrip("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{lines.path} is not valid JSON: {error}. Check that it is whole."
        ) from error
    return (_json_row(number, record, keys) for number, record in enumerate(records, 1))


def sheet_rows(path: Path, sheet: int | str | None) -> Iterator[Row]:
    """The rows of a workbook's sheet, as the text that a CSV of it would hold."""
    calamine = library("python_calamine", "excel")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            if sheet is None:
                chosen = [name for name in names if book.get_sheet_by_name(name).height] or names[
                    :1
                ]
            else:
                chosen = [name for name in names if name == str(sheet)]
                chosen = chosen or [name for at, name in enumerate(names) if at == sheet]
            if len(chosen) != 1:
                raise UserError(
                    f"{path} has the sheets {some_of(names)}. Name one of them with data.sheet."
                )
            rows = book.get_sheet_by_name(chosen[0]).to_python(skip_empty_area=False)
    except (OSError, calamine.CalamineError) as error:
        raise UserError(f"{path} cannot be read: {error}. Save it again, or as CSV.") from error
    return (Row(line, [*map(label_of_value, cells)]) for line, cells in enumerate(rows, 1))


def first_rows(rows: Iterable[Row]) -> list[Row]:
    """Enough rows to tell a file's format from."""
    taken, length = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        taken.append(row)
        if (length := length + sum(map(len, map(str, row.cells)))) > 4 * MAX_RECORD:
            break
    return taken


def _json_row(number: int, record: Any, keys: Sequence[str] | None) -> Row:
    if not isinstance(record, dict):
        return Row(number, [], "it is not a JSON object")
    return Row(number, [record] if keys is None else [record.get(key) for key in keys])


def _labelled(line: str) -> list[str]:
    """A line's label and text. fastText's labels may be several, and may stand anywhere."""
    label, text, *_ = [*line.split(None, 1), "", ""]
    if FASTTEXT in text:
        words = line.split()
        if labels := [word.removeprefix(FASTTEXT) for word in words if word.startswith(FASTTEXT)]:
            text = " ".join(word for word in words if not word.startswith(FASTTEXT))
            label = tag_set(labels) if len(labels) > 1 else labels[0]
    return [label, text]


def _fields(line: str, path_end: str) -> list[str]:
    """Cells that spaces divide. The first may hold spaces of its own if it is a path."""
    words = line.split()
    if len(words) == 2 and "." not in words[1] and '"' not in line and "'" not in line:
        return words
    if not words:
        return [""]
    path = re.match(rf"""\s*["']?(.*{path_end})["']?(?=\s|$)""", line)
    rest = re.findall(r""""(.*?)"(?!\S)|'(.*?)'(?!\S)|(\S+)""", line[path.end() if path else 0 :])
    return [*(path.groups() if path else ()), *map("".join, rest)]


def _row_with_quotes(line: str, lines: Lines, dialect: Dialect) -> Row:
    """In a TSV, a quote may be plain text (GLUE) or enclose a cell (Excel, pandas)."""
    number, delimiter, quote = lines.number, dialect.delimiter, dialect.quote
    plain = line.rstrip("\n").split(delimiter)
    is_csv = delimiter in ",;"
    may_be_plain = not is_csv and dialect.width in (0, len(plain))
    opens = any(c.lstrip(" ").startswith(quote) and not _quoted(quote).fullmatch(c) for c in plain)
    if delimiter == "\t" and not opens:
        return Row(number, [_unquoted(cell, dialect) for cell in plain])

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

    for escape in (None, "\\") if f"\\{quote}" in line else (None,):  # Spark escapes like that.
        try:
            cells = next(csv.reader(continued(), _csv_dialect(delimiter, quote, escape)))
            swallows_cells = may_be_plain and len(cells) < dialect.width
            if not swallows_cells and not (taken and dialect.width and any(cells[dialect.width :])):
                return Row(number, cells)
        except csv.Error:
            pass
        lines.put_back(taken)
        taken.clear()
    unclosed = is_csv and any(c.startswith(quote) and c.count(quote) % 2 for c in plain)
    return Row(number, plain, "a quote is never closed" if unclosed else None)


def _unquoted(cell: str, dialect: Dialect) -> str:
    """Writers that quote only where they must leave `"Hello"` to mean itself."""
    quoted, doubled = _quoted(dialect.quote).fullmatch(cell), 2 * dialect.quote
    is_quoted = quoted and (dialect.quotes_all or doubled in quoted[1])
    return quoted[1].replace(doubled, dialect.quote) if quoted and is_quoted else cell


@cache
def _quoted(quote: str) -> re.Pattern[str]:
    return re.compile("Q((?:[^Q]|QQ)*+)Q".replace("Q", re.escape(quote)))


@cache
def _csv_dialect(delimiter: str, quote: str, escape: str | None) -> Any:
    options: Any = {"delimiter": delimiter, "quotechar": quote, "escapechar": escape}
    return csv.reader([], strict=True, skipinitialspace=True, **options).dialect
