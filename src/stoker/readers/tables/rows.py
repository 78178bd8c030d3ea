"""Split a file into lines and into rows of cells. Nothing here knows what a cell means.

Python's `csv` splits the cells, one line at a time. DuckDB and pyarrow each silently misread some
ordinary files, such as a TSV whose texts contain quotes. They also cannot start in the middle of a
file.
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

# The maximum length of a record, in characters.
MAX_RECORD = 1_000_000
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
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
        # The number of the line that was returned last.
        self.number = 0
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
        # Concatenated files may each start with a byte-order mark.
        return line.lstrip("\ufeff") or next(self)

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
    """Open a text file, which may be gzipped, as `Lines`.

    The encoding comes from the byte-order mark, or else from `encoding`, or else is UTF-8.
    """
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
    """Read the whole of a small text file, which may be gzipped.

    Args:
        path: The file.
        encoding: The file's encoding, if it is not UTF-8 and has no byte-order mark.

    Returns:
        The text, with no byte-order mark and with every line ending converted to a newline.

    Raises:
        UserError: If the file cannot be read or decoded, or a line has over a million characters.

    Example:
        >>> names = read_text(Path("classes.txt")).splitlines()
    """
    with open_lines(path, encoding) as lines:
        return "".join(lines)


def first_bytes(path: Path, count: int) -> bytes:
    """Return the first `count` bytes of a file."""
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
    return UserError(
        f"{path} cannot be read: {cause}. Check that the file is complete and that you may read it."
    )


class Row(NamedTuple):
    """A row of a table, before its columns are given roles."""

    line: int
    cells: Sequence[Any]
    problem: str | None = None

    def is_blank(self) -> bool:
        """Return True if all cells are blank. Excel writes an empty row as bare delimiters."""
        return not "".join(self.cells).strip(_BLANK)


@dataclass(frozen=True)
class Dialect:
    """The delimiter and the quoting rules of a delimited file."""

    # A space means lines of `label text`. An empty string means that each line is one cell.
    delimiter: str
    # The number of cells in a row, or 0 while that is unknown.
    width: int = 0
    # True if all text cells are quoted, as R writes them.
    quotes_all: bool = False
    quote: str = '"'
    # Set for a list of images. With a space as delimiter, lines are then `path label ...`, and the
    # path ends at a suffix that matches this pattern.
    path_end: str | None = None


def delimited_rows(lines: Lines, dialect: Dialect, blanks: bool = False) -> Iterator[Row]:
    """Yield the rows of a delimited file.

    Blank rows are skipped unless `blanks` is set. Even then, an empty line counts as a row only in
    a file that has no delimiter.
    """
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
            # A file with one column need not quote its commas.
            row = Row(number, [text])
        if text.strip(nothing) or not row.is_blank() or (blanks and (text or not delimiter)):
            yield row


def json_rows(lines: Lines, keys: Sequence[str] | None) -> Iterator[Row]:
    """Yield the rows of a JSON Lines file. Without `keys`, a row's only cell is the object."""
    for line in lines:
        if line.strip():
            try:
                yield _json_row(lines.number, json.loads(line, strict=False), keys)
            except (ValueError, RecursionError):
                yield _json_row(lines.number, None, keys)


def json_array_rows(lines: Lines, keys: Sequence[str] | None) -> Iterator[Row]:
    """Return the rows of a JSON array of objects, like `json_rows`. The file is read whole."""
    try:
        records = json.loads(lines.file.read().lstrip("\ufeff"), strict=False)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{lines.path} is not valid JSON: {error}. Check that the file is complete."
        ) from error
    return (_json_row(number, record, keys) for number, record in enumerate(records, 1))


def sheet_rows(path: Path, sheet: int | str | None) -> Iterator[Row]:
    """Return the rows of a workbook's sheet, with each cell as the text that a CSV would have."""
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
    """Return enough of the first rows to detect a file's format."""
    taken, length = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        taken.append(row)
        if (length := length + sum(map(len, map(str, row.cells)))) > 4 * MAX_RECORD:
            break
    return taken


def _json_row(number: int, record: object, keys: Sequence[str] | None) -> Row:
    if not isinstance(record, dict):
        return Row(number, [], "it is not a JSON object")
    return Row(number, [record] if keys is None else [record.get(key) for key in keys])


def _labelled(line: str) -> list[str]:
    """Split a line into label and text. fastText allows several labels, anywhere in the line."""
    label, text, *_ = [*line.split(None, 1), "", ""]
    if FASTTEXT in text:
        words = line.split()
        if labels := [word.removeprefix(FASTTEXT) for word in words if word.startswith(FASTTEXT)]:
            text = " ".join(word for word in words if not word.startswith(FASTTEXT))
            label = tag_set(labels) if len(labels) > 1 else labels[0]
    return [label, text]


def _fields(line: str, path_end: str) -> list[str]:
    """Split a line at spaces. The first cell may contain spaces if it is an image path."""
    words = line.split()
    if len(words) == 2 and "." not in words[1] and '"' not in line and "'" not in line:
        return words
    if not words:
        return [""]
    path = re.match(rf"""\s*["']?(.*{path_end})["']?(?=\s|$)""", line)
    rest = re.findall(r""""(.*?)"(?!\S)|'(.*?)'(?!\S)|(\S+)""", line[path.end() if path else 0 :])
    return [*(path.groups() if path else ()), *map("".join, rest)]


def _row_with_quotes(line: str, lines: Lines, dialect: Dialect) -> Row:
    """Parse a row that contains quotes, and may continue on the following lines.

    In a TSV, a quote may be plain text (GLUE) or may enclose a cell (Excel, pandas).
    """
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
                # Each line is a whole row, so the quote was plain text.
                return
            if (length := length + len(following)) > MAX_RECORD:
                raise lines.too_long(number)
            yield following

    # Spark escapes a quote with a backslash.
    for escape in (None, "\\") if f"\\{quote}" in line else (None,):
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
    """Remove the quotes around a TSV cell, unless they are part of its text.

    Writers that quote only where necessary leave `"Hello"` as it is, so its quotes are kept.
    """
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
