"""Rows of Parquet and Arrow files, as Hugging Face's `datasets`, Spark and Dask write them."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stoker.core.errors import UserError, library
from stoker.readers.tables.rows import Row, first_bytes

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_BATCH_ROWS = 256


def is_columnar(path: Path) -> bool:
    """Return True if the file is in Parquet or Arrow format."""
    start = first_bytes(path, 6)
    return start[:4] in (_PARQUET, _ARROW_STREAM) or start == _ARROW_FILE + b"W1"


def column_names(path: Path) -> list[str]:
    """Return the file's column names, followed by the partition columns in its folder names."""
    return list(dict.fromkeys([*_schema(path).names, *_partitions(path)]))


def columns_to_sample(path: Path, typed: Collection[int | str], has_images: bool) -> list[str]:
    """Return the columns that could have a role, such as the text or the label.

    Columns of audio, timestamps and similar types are included only if the user named them in
    `typed`.
    """
    types, schema = library("pyarrow", "parquet").types, _schema(path)

    def is_text(kind: Any) -> bool:
        return types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind)

    def is_plain(kind: Any) -> bool:
        # This is a list type or a categorical type.
        if hasattr(kind, "value_type"):
            return is_plain(kind.value_type)
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
        return is_number or types.is_boolean(kind) or types.is_date(kind) or is_text(kind)

    def may_be_samples(kind: Any) -> bool:
        if types.is_struct(kind):
            return has_images and {field.name for field in kind} == {"bytes", "path"}
        # Some older writers store text as plain binary.
        is_bytes = types.is_binary(kind) or types.is_large_binary(kind)
        return is_bytes and (has_images or not any(map(is_text, schema.types)))

    wanted = {str(choice).lower() for choice in typed}
    sampled = [
        field.name
        for at, field in enumerate(schema)
        if is_plain(field.type)
        or may_be_samples(field.type)
        or wanted & {str(at), field.name.lower()}
    ]
    return list(dict.fromkeys([*sampled, *_partitions(path)]))


def columnar_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of these columns, without reading any other column."""
    stored, partitions, number = _schema(path).names, _partitions(path), 0
    with _opened(path, [name for name in columns if name in stored]) as (_, batches):
        for batch in batches:
            cells = [
                _as_list(batch[name]) if name in stored else [partitions[name]] * len(batch)
                for name in columns
            ]
            for at in range(len(batch)):
                yield Row(number := number + 1, [column[at] for column in cells])


def stored_class_names(path: Path, column: str) -> list[str]:
    """Return the class names that Hugging Face's `datasets` stored for a label column."""
    metadata = _schema(path).metadata or {}
    try:
        feature = json.loads(metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (LookupError, TypeError, ValueError, AttributeError):
        return []


def _schema(path: Path) -> Any:
    with _opened(path, []) as (schema, _):
        return schema


@contextmanager
def _opened(path: Path, columns: list[str]) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Open a file, and yield its schema and small batches that have at least these columns."""
    arrow, start = library("pyarrow", "parquet"), first_bytes(path, 4)
    try:
        if start == _PARQUET:
            parquet = library("pyarrow.parquet", "parquet")
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
                yield file.schema_arrow, batches
            return
        # With a memory map, columns that are not accessed are not read.
        with arrow.memory_map(str(path)) as mapped:
            if start == _ARROW_STREAM:
                whole = reader = arrow.ipc.open_stream(mapped)
            else:
                reader = arrow.ipc.open_file(mapped)
                whole = map(reader.get_batch, range(reader.num_record_batches))
            parts = (
                b.slice(at, _BATCH_ROWS) for b in whole for at in range(0, len(b), _BATCH_ROWS)
            )
            yield reader.schema, parts
    except (OSError, arrow.ArrowException) as error:
        raise UserError(
            f"{path} cannot be read: {error}. Check that the file is complete."
        ) from error


def _as_list(column: Any) -> list[Any]:
    """Convert a column to a list. Times become text, as Python's times have no nanoseconds."""
    arrow = library("pyarrow", "parquet")
    if arrow.types.is_timestamp(column.type):
        # Dropping the time zone leaves the times in UTC.
        column = column.cast(arrow.timestamp(column.type.unit))
    return (column.cast("string") if arrow.types.is_temporal(column.type) else column).to_pylist()


def _partitions(path: Path) -> dict[str, str | None]:
    """Return the column values that a partitioned table keeps in folder names like `label=cat`."""
    folders = takewhile(lambda name: "=" in name, reversed(path.parent.parts))
    pairs = (map(unquote, name.split("=", 1)) for name in reversed([*folders]))
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
