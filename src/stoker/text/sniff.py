"""Find a file's format from its first rows. Where two readings are possible, ask."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from stoker.errors import UserError
from stoker.text.columns import Choice, Column, choose_columns
from stoker.text.delimiter import find_reading, read_with
from stoker.text.header import named_header, starts_with_header
from stoker.text.rows import Row, first_rows, json_rows, parquet_rows
from stoker.text.table import DELIMITERS, Columns, Table, as_text
from stoker.textfile import first_bytes, open_lines

_WHOLE_JSON = re.compile(r'\[\s*\{\s*"|\[\s*\[\s*"|\{\s*\n|\{"[^"]*":\{"0":')


@dataclass(frozen=True)
class Sniffer:
    """What is known before a file is opened: what the user said, and what training showed."""

    text_column: Choice = None
    pair_column: Choice = None
    label_column: Choice = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str | None = None
    like: Table | None = None  # The training table, whose form other splits most likely share.
    labels: Collection[str] | None = None  # Training's. Given for a split that may have none.

    def table(self, path: Path) -> Table:
        if first_bytes(path, 4) == b"PAR1":
            return self._keyed(path, "parquet", first_rows(parquet_rows(path, None)))
        with open_lines(path, self.encoding) as lines:
            start = lines.file.read(4096).lstrip("\ufeff").lstrip()
            lines.file.seek(0)
            if _WHOLE_JSON.match(start):
                raise UserError(
                    f"{path} is one JSON value, not JSON Lines. Write one object a line, as "
                    'pandas does with to_json(path, orient="records", lines=True).'
                )
            is_json = re.match(r'\{\s*"', start) or (start and ".jsonl" in path.suffixes)
            if is_json and self.delimiter is None:
                table = self._keyed(path, "jsonl", first_rows(json_rows(lines, None)))
            else:
                table = self._delimited(path)
        return replace(table, encoding=lines.encoding)

    def _keyed(self, path: Path, kind: Literal["jsonl", "parquet"], rows: list[Row]) -> Table:
        records = [row.cells[0] for row in rows if not row.problem]
        names = tuple(dict.fromkeys(key for record in records for key in record))[:1000]
        cells = [[record.get(name) for name in names] for record in records]
        return Table(path, kind, names, self._columns(path, names, cells))

    def _delimited(self, path: Path) -> Table:
        if self.delimiter is None:
            dialect, rows, _ = find_reading(path, self.encoding, self.labels)
        else:
            mark = DELIMITERS.get(self.delimiter, self.delimiter.replace("\\t", "\t"))
            dialect, rows, _ = read_with(path, self.encoding, mark)
        header = None
        if rows and self.header is not False:
            expected = [self.text_column, self.pair_column, self.label_column]
            header = named_header(rows, [*expected, *(self.like.names if self.like else ())])
            is_table = dialect.width > 1 and dialect.delimiter != " "
            if not header and (self.header or (is_table and starts_with_header(path, rows))):
                header = rows[0]
        names = tuple(cell.strip() for cell in header.cells) if header else ()
        first_line = header.line + 1 + "".join(header.cells).count("\n") if header else 1
        cells = [row.cells for row in rows if row.line >= first_line]
        if dialect.delimiter == " " and cells:
            columns = Columns(text=1, pair=None, label=0, split=None)
        else:
            columns = self._columns(path, names, cells)
        return Table(path, "delimited", names, columns, dialect=dialect, first_line=first_line)

    def _columns(self, path: Path, names: Sequence[str], rows: Sequence[Sequence[Any]]) -> Columns:
        if not rows or not rows[0]:
            raise UserError(f"{path} holds no records. Each needs a text and a label.")
        columns = [
            Column(at, names[at] if names else "", [*filter(None, (as_text(r[at]) for r in rows))])
            for at in range(len(rows[0]))
        ]
        like, needs_label = self.like, self.labels is None
        text, pair, label = self.text_column, self.pair_column, self.label_column
        if len(columns) == 1 and not needs_label:
            return Columns(text=0, pair=None, label=None, split=None)
        if like and like.names and like.names[like.columns.text] in names:
            text, pair, label = (at if at is None else like.names[at] for at in like.columns[:3])
            label = label if label in names else None
        elif like and like.dialect and not (names or like.names):
            same_form = like.dialect.width == len(columns) and like.dialect.delimiter != " "
            if same_form and not columns[like.columns.text].is_numeric():
                text, pair, label = like.columns[:3]
        return choose_columns(path, columns, text, pair, label, needs_label)
