"""Read a text file in whatever encoding its editor chose, without ever guessing."""

import codecs
import re
from pathlib import Path

from stoker.errors import UserError

_BY_MARK = [  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with no byte-order mark and with `\\n` for every line ending."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise UserError(f"{path} is a workbook or an archive. Save or unpack it as CSV or text.")
    used = encoding or next((name for marks, name in _BY_MARK if data.startswith(marks)), "utf-8")
    advice = (
        "Save it as UTF-8, or name its encoding, such as data.encoding=gbk (Chinese), "
        "data.encoding=cp1252 (Western) or data.encoding=utf-16-le."
    )
    try:
        text = data.decode(used)
    except LookupError as error:
        raise UserError(f"data.encoding={encoding} is not a known encoding. {advice}") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not {used} text. {advice}") from error
    if "\0" in text:
        raise UserError(f"{path} is not {used} text. {advice}")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))
