"""Read a text file line by line, gzipped or not, in whatever encoding its editor chose."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from stoker.errors import UserError

MAX_RECORD = 1_000_000  # Characters.
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = (
    "Save it as UTF-8, or name its encoding, such as data.encoding=gbk (Chinese), "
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
    """`encoding` is for files that do not show their own. A legacy one is never guessed."""
    try:
        opener: Any = gzip.open if first_bytes(path, 2) == b"\x1f\x8b" else open
        with opener(path, "rb") as file:
            encoding = _encoding(path, file.read(1 << 14), encoding)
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


def _encoding(path: Path, head: bytes, given: str | None) -> str:
    if head.startswith(_ARCHIVES) or head[257:263] in (b"ustar\0", b"ustar "):
        raise UserError(
            f"{path} is an archive or an old workbook. Unpack it, or save it as CSV or .xlsx."
        )
    try:
        "".encode(given or "utf-8")
    except LookupError as error:
        raise UserError(f"data.encoding={given} is not a known encoding. {_ADVICE}") from error
    if (shown := json.detect_encoding(head)) != "utf-8":  # By its byte-order mark, or its zeros.
        return shown.removesuffix("-sig")
    # One split may be in UTF-8 beside another that is not, and UTF-8 never arises by chance.
    if given and b"\0" not in head and len(head) - len(head.decode("ascii", "ignore")) >= 16:
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder("utf-8")().decode(head)
            return "utf-8"
    is_gbk = given and codecs.lookup(given).name in ("gbk", "gb2312")
    return "gb18030" if is_gbk else given or "utf-8"  # It holds all of GBK, and what Windows adds.


def _unreadable(path: Path, error: Exception) -> UserError:
    cause = getattr(error, "strerror", None) or error
    return UserError(f"{path} cannot be read: {cause}. Check that it is whole, and readable.")
