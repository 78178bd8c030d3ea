"""Read a text file line by line, gzipped or not."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from stoker.errors import UserError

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
