"""Read the documents of a corpus for language modelling."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stoker.core.errors import UserError, library
from stoker.readers.data_files import DataFiles
from stoker.readers.tables.rows import open_lines, read_text
from stoker.samples.hold_out import split_named

_PLAIN = re.compile(r"\.(txt|text|md|rst|raw|tokens|train|valid|dev|test)(\.gz)?$", re.IGNORECASE)
_RECORDS = re.compile(r"\.(jsonl?|ndjson|parquet)(\.gz)?$", re.IGNORECASE)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NEXT_VALUE = re.compile(r"[^\s\ufeff\x1a]")


def is_document(name: str) -> bool:
    """Return True if the file name suggests plain text, or records that each contain a text.

    Args:
        name: The file's name or path.

    Example:
        >>> is_document("corpus.jsonl.gz")
        True
    """
    return bool(_PLAIN.search(name) or _RECORDS.search(name))


def document_splits(files: DataFiles, is_raw: bool = False) -> dict[str, list[Path]]:
    """Return the files of each split of a corpus.

    A title such as "Dog training basics" does not name a split. So if any file belongs to no split,
    the rule becomes stricter: only a folder, or a name such as `train.txt` or `wiki.valid.raw`,
    assigns a file to a split.

    Args:
        files: The files under `data.root`.
        is_raw: If True, take only plain text, and let any word of a file's name give its split.

    Example:
        >>> training_paths = document_splits(files)["train"]
    """
    everything = files.under()
    paths = [path for path in everything if _PLAIN.search(path.name) or path == files.root]
    if not is_raw:
        records = [path for path in everything if _RECORDS.search(path.name)]
        paths = max(paths, records, key=lambda group: sum(path.stat().st_size for path in group))

    def strict_split_of(path: Path) -> str | None:
        named = (split_named(part, exactly=True) for part in path.name.split("."))
        return files.split_of(path.parent) or next(filter(None, named), None)

    split_of: Callable[[Path], str | None] = files.split_of
    if not is_raw and not all(map(files.split_of, paths)):
        split_of = strict_split_of
    return files.by_split(paths, split_of, "plain text, JSON Lines or Parquet")


def read_documents(
    path: Path,
    encoding: str | None = None,
    column: str = "text",
    is_raw: bool = False,
    by_line: bool = False,
) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each document in a file.

    A text file is one document. In JSON, JSON Lines and Parquet, each record is a document.

    Args:
        path: The file.
        encoding: The file's encoding, if it is not UTF-8 and has no byte-order mark.
        column: The key or the column that contains a record's text.
        is_raw: If True, take the whole file as one document, whatever it contains.
        by_line: If True, each line of a text file that is not blank is a document.

    Example:
        >>> texts = [text for name, text in read_documents(Path("corpus.jsonl"))]
    """
    suffix = found[1].lower() if (found := _RECORDS.search(path.name)) else ""
    if {".csv", ".tsv", ".xlsx"} & {*path.suffixes} and not is_raw:
        raise UserError(
            f"{path} is a table, of which a model should learn only one column. Save it as JSON "
            "Lines or Parquet, or save the texts alone as a .txt file."
        )
    if suffix == "parquet" and not is_raw:
        records = parquet_rows(path, column)
    else:
        text = (
            read_json_text(path, encoding) if suffix and not is_raw else read_text(path, encoding)
        )
        if is_raw or not (suffix or _STARTS_AS_JSON.match(text)):
            lines = enumerate(text.split("\n") if by_line else (), 1)
            named = [(f"{path}, line {number}", line) for number, line in lines if line.strip()]
            yield from named or [(str(path), text)]
            return
        records = json_records(path, text)
    for place, record in records:
        value = record.get(column, record) if isinstance(record, dict) else record
        if not isinstance(value, str | None):
            keys = f" It has the keys {list(record)!r:.200}." if isinstance(record, dict) else ""
            raise UserError(
                f"{path}, {place}, has no text under `{column}`.{keys} Name the key of the texts "
                "in this JSON or table with data.text_column."
            )
        yield f"{path}, {place}", value or ""


def read_json_text(path: Path, encoding: str | None) -> str:
    """Return the text of a JSON file, which may be one line of any length."""
    with open_lines(path, encoding) as lines:
        text = lines.file.read()
    # `read_text` raises the error that names the line which cannot be decoded.
    return read_text(path, encoding) if _UNDECODED.search(text) else text


def json_records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) for each record of a JSON array or of JSON Lines."""
    decoder, position, line = json.JSONDecoder(), 0, 1
    while start := _NEXT_VALUE.search(text, position):
        line += text.count("\n", position, start.start())
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            raise UserError(
                f"{path}, line {getattr(error, 'lineno', line)}, is not valid JSON: {cause}. "
                "Correct or remove that line."
            ) from error
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            yield from ((f"record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start.start(), position)


def parquet_rows(path: Path, column: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield (location, record) for each row. A record has only `column`, if that column exists."""
    try:
        file = library("pyarrow.parquet", "parquet").ParquetFile(path)
        columns = [column] if column in file.schema_arrow.names else None
        rows = (row for batch in file.iter_batches(columns=columns) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}. Save it again.") from error
