"""A file whose format is known, and the records in it. Images and texts are read alike."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stoker.core.errors import UserError, some_of
from stoker.readers.tables import rows as cut
from stoker.readers.tables.columnar import columnar_rows
from stoker.readers.tables.rows import (
    FASTTEXT,
    MAX_RECORD,
    Dialect,
    Lines,
    Row,
    first_bytes,
    open_lines,
    read_text,
)
from stoker.samples.hold_out import split_named
from stoker.samples.info import Reason, Record
from stoker.samples.labels import FLAGS, as_text, label_of_cell, tag_set

NO_LABEL_PROBLEM, NO_TEXT_PROBLEM = "it has no label", "it has no text"
_NO_MARK_PROBLEM = "its label's columns are blank; if that means no tag, pass data.targets=tags"
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# A placeholder for an image's bytes among a column's values.
IMAGE_BYTES = "(image)"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|合计|总计)\b:?( *\(?\d+\)?)?", re.I)
_KINDS = {
    "jsonl": "JSON Lines",
    "json": "a JSON array",
    "columnar": "Parquet or Arrow",
    "sheet": "a workbook",
}


class Columns(NamedTuple):
    """The index of the column that has each role. For images, `text` is the column of paths."""

    text: int
    pair: int | None
    label: int | Sequence[int] | None
    split: int | None
    id: int | None = None
    # The column that the user named, or else a column whose name suggests groups.
    group: int | None = None
    fold: int | None = None
    features: Sequence[int] | None = None

    def labels(self) -> Sequence[int]:
        return [self.label] if isinstance(self.label, int) else self.label or []


@dataclass(frozen=True)
class Table:
    """A file, with everything needed to read its records. A folder of texts is also a `Table`."""

    path: Path
    kind: Literal["delimited", "jsonl", "json", "columnar", "sheet", "folder"]
    # The column names. Empty if there is no header.
    names: tuple[str, ...]
    columns: Columns
    encoding: str | None = None
    dialect: Dialect | None = None
    sheet: int | str | None = None
    # The header's line number. Any lines before the header are titles.
    header_line: int = 0
    first_line: int = 1
    # The text files, if this table is a folder.
    files: tuple[str, ...] = ()
    # The label of every record, if the folder or file contains a single class.
    label: str | None = None
    holds: Literal["texts", "paths", "images"] = "texts"
    # The labels in the first rows.
    usual_labels: tuple[str, ...] = ()
    targets: str = "auto"
    # True if the tag columns contain 1 and -1 instead of 1 and 0.
    no_is_minus_one: bool = False
    # The training label and the name of each class number that the file stores a name for.
    class_names: tuple[tuple[str, str], ...] = ()
    # The splits that "no" and "yes" stand for in a column such as `is_valid`.
    flag: tuple[str, str] | None = None
    # The split whose rows to read, if the table has a split column.
    only: str | None = None
    # The splits whose rows are counted as left out. If several splits read this file, only one
    # counts those rows and the faulty rows. The others have None here.
    counts: tuple[str, ...] | None = ()
    # True to keep blank rows too, so that predictions line up with the input rows.
    every_row: bool = False

    def describe(self) -> str:
        form = _KINDS.get(self.kind, "")
        if self.dialect and not form:
            mark = self.dialect.delimiter
            name = {value: key for key, value in DELIMITERS.items()}.get(mark, repr(mark))
            header = f"a header, data from line {self.first_line}" if self.names else "no header"
            form = f"{f'{name}-separated' if mark else 'lines'}, {self.encoding}, {header}"
        roles = {role: [at] for role, at in self.columns._asdict().items() if at is not None}
        roles = {"text" if self.holds == "texts" else self.holds: roles.pop("text")} | roles
        roles |= {"label": list(self.columns.labels())} if "label" in roles else {}
        roles |= {"features": list(self.columns.features)} if self.columns.features else {}
        found = [f"{role} in {some_of(map(self.column_name, at), 9)}" for role, at in roles.items()]
        used = {at for places in roles.values() for at in places}
        unused = [repr(name) for at, name in enumerate(self.names) if name and at not in used]
        rest = f"; not used: {some_of(unused, 9)}" if unused else ""
        return f"{self.path.name}: {form}; {', '.join(found)}{rest}"

    def column_name(self, at: int) -> str:
        return repr(self.names[at]) if self.names else f"column {at}"

    def column_key(self, at: int) -> str:
        """Return the name or index that a user would type to choose a column."""
        return self.names[at] if self.names else str(at)

    def label_columns(self) -> list[str]:
        return [self.names[at] for at in self.columns.labels()] if self.names else []

    def feature_columns(self) -> list[int | str]:
        return [self.names[at] if self.names else at for at in self.columns.features or ()]

    def keys_of(self, record: Record) -> dict[str, object]:
        """Return the keys that join a prediction to its row of this table."""
        if self.files:
            return {"id": record.id}
        keys: dict[str, object] = {"line": record.line}
        if self.columns.id is not None:
            keys["id"] = record.id
        elif self.holds == "paths":
            keys["id"] = record.text
        return keys

    def where(self, line: int) -> str:
        if self.files:
            return self.files[line - 1]
        return f"{self.path}, {'line' if self.kind in ('delimited', 'jsonl') else 'row'} {line}"

    def paths(self) -> list[Path]:
        return [*map(Path, self.files)] or [self.path]

    def can_seek(self) -> bool:
        is_text = self.kind in ("delimited", "jsonl")
        return self.kind == "folder" or (is_text and first_bytes(self.path, 2) != b"\x1f\x8b")


class Reader:
    """A reader of a table's records, from the start or from an earlier reader's `position`."""

    def __init__(self, table: Table, position: int = 0) -> None:
        self.table = table
        # The lines at which a stray quote seems to swallow the following rows.
        self._swallowing: list[int] = []
        self._lines: Lines | None = None
        self._files_read, self._is_ahead = position, False
        self._usual = set(table.usual_labels)
        records = self._of_folder() if table.files else self._of_file(position)
        self.records = self._with_last_rows_marked(records)

    def position(self) -> int | None:
        """Return where the next record starts, or None if this reader has read past that point."""
        lines = self._lines
        if self._is_ahead or (lines and lines.put_aside):
            return None
        return lines.file.tell() if lines else self._files_read

    def doubts(self) -> list[str]:
        """Return warnings about the records so far that are valid but look wrong."""
        if not self._swallowing:
            return []
        return [
            f"In {self.table.path}, a quote on line {some_of(self._swallowing, 5)} opens a cell "
            "that swallows the next lines, although they look like rows. Double that quote, or "
            "pass data.quote=none."
        ]

    def close(self) -> None:
        self.records.close()

    def _of_folder(self) -> Iterator[Record]:
        label = self.table.label or ""
        for path in self.table.files[self._files_read :]:
            self._files_read += 1
            try:
                text = read_text(Path(path), self.table.encoding).strip()
                problem: str = Reason.EMPTY if self.table.every_row else NO_TEXT_PROBLEM
            except UserError as error:
                text, problem = "", str(error).removeprefix(path).lstrip(", ")
            yield Record(self._files_read, text, None, label, None if text else problem, id=path)

    def _of_file(self, position: int) -> Iterator[Record]:
        table = self.table
        if table.kind == "columnar":
            yield from self._records(_columnar_rows(table))
        elif table.kind == "sheet":
            rows = cut.sheet_rows(table.path, table.sheet)
            yield from self._records(
                self._whole(row for row in rows if row.line != table.header_line)
            )
        else:
            with open_lines(table.path, table.encoding) as self._lines:
                yield from self._records(self._text_rows(self._lines, position))

    def _text_rows(self, lines: Lines, position: int) -> Iterator[Row]:
        table = self.table
        if position:
            lines.file.seek(position)
            # The true line number is unknown after a seek, and is not needed.
            lines.number = table.first_line
        else:
            for number in range(1, table.first_line):
                line = next(lines, "")
                if number < (table.header_line or table.first_line) and line.strip(" \t,;|\n"):
                    yield Row(number, [], Reason.COMMENT if line.startswith("#") else Reason.TITLE)
        if table.dialect and table.label is not None:
            rows = cut.delimited_rows(lines, table.dialect)
            yield from (Row(line, [*cells, table.label]) for line, cells, _ in rows)
        elif table.dialect:
            yield from self._whole(cut.delimited_rows(lines, table.dialect, table.every_row))
        else:
            read = cut.json_rows if table.kind == "jsonl" else cut.json_array_rows
            yield from read(lines, table.names)

    def _whole(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Yield the rows, marking titles, comments and rows that have the wrong number of cells."""
        table = self.table
        assert table.dialect
        names, width, has_comments = list(table.names), table.dialect.width, table.holds == "paths"
        is_sheet, first_name = table.kind == "sheet", names[0] if names else None
        for row in rows:
            line, cells, problem = row
            is_ordinary = len(cells) == width and not is_sheet and cells[0].strip() != first_name
            if is_ordinary and not (has_comments and "#" in cells[0]):
                yield row
                continue
            if is_sheet and row.is_blank() and not table.every_row:
                continue
            if line < table.first_line:
                problem = Reason.TITLE
            elif has_comments and _is_comment(cells, table.columns.text):
                problem = Reason.COMMENT
            elif names and cells[0].strip() == names[0] and [c.strip() for c in cells] == names:
                # Concatenated files repeat their header. With a single column, the row may be a
                # sample instead.
                problem = None if width == 1 and table.every_row else Reason.TITLE
            elif len(cells) != width and not problem:
                if len(cells) == width - 1 == table.columns.label or row.is_blank():
                    cells = [*cells, *[""] * width]
                elif len(cells) < width or "".join(cells[width:]).strip():
                    problem = _wrong_width(cells, width)
            yield Row(line, cells, problem)

    def _records(self, rows: Iterator[Row]) -> Iterator[Record]:
        table = self.table
        text_at, pair_at, label_at, split_at, id_at, group_at, fold_at, features_at = table.columns
        needs_label = label_at is not None and table.targets != "tags"
        # This loop sees millions of rows. The cells of a delimited file are known to be text.
        text_of: Callable[[Any], str] = str.strip if table.dialect else as_text
        label_of = lru_cache(1 << 15)(as_label) if table.dialect else as_label
        has_one_label, needs_text = isinstance(label_at, int), table.holds != "images"
        for line, cells, problem in rows:
            if table.only and not problem and split_at is not None:
                split = self._split(cells[split_at])
                if split is None:
                    problem = (
                        f"its split, {as_text(cells[split_at])!r}, is not train, val or test; "
                        "data.split_column=false passes over that column"
                    )
                elif split != table.only:
                    if split in (table.counts or ()):
                        yield Record(line, "", None, "", Reason.OTHER_SPLIT)
                    continue
            if problem:
                if table.counts is not None:
                    yield Record(line, " ".join(map(as_text, cells)).strip(), None, "", problem)
                continue
            text = text_of(cells[text_at])
            pair = None if pair_at is None else text_of(cells[pair_at])
            if has_one_label:
                label = label_of(cells[label_at])  # type: ignore[index]
            else:
                label, problem = self._label_of_several(cells)
            if (not text or pair == "") and needs_text:
                problem = NO_TEXT_PROBLEM if table.holds == "texts" else "it names no image"
                problem = Reason.EMPTY if table.every_row else problem
                if label and _TOTAL.fullmatch(label):
                    text = label
            elif needs_label and not label:
                may_be_tags = not has_one_label and table.targets == "auto"
                problem = problem or (_NO_MARK_PROBLEM if may_be_tags else NO_LABEL_PROBLEM)
            elif not table.dialect:
                problem = problem or _typed_problem(table, line, cells, f"{text}{pair}{label}")
            elif "\n" in text and self._holds_rows(text):
                self._swallowing.append(line)
            name = "" if id_at is None else text_of(cells[id_at])
            group = "" if group_at is None else label_of_cell(as_text(cells[group_at]))
            fold = "" if fold_at is None else label_of_cell(as_text(cells[fold_at]))
            features = tuple(as_text(cells[at]) for at in features_at) if features_at else ()
            yield Record(line, text, pair, label, problem, name, group, fold, features)

    def _with_last_rows_marked(self, records: Iterator[Record]) -> Generator[Record, None, None]:
        """Yield the records, marking the total rows at the end of the table.

        A row counts as a total only at the very end. Blank rows at the very end are dropped.
        """
        waiting: list[Record] = []
        usual, keeps_blanks = self._usual, self.table.every_row and self.table.dialect
        for record in records:
            if record.problem or record.label not in usual:
                is_blank = keeps_blanks and not (record.text or record.pair or record.id)
                if is_blank or self._is_total(record):
                    waiting.append(record)
                    continue
            if waiting:
                self._is_ahead = True
                yield from waiting
                self._is_ahead, waiting = False, []
            yield record
        self._is_ahead = True
        yield from (last._replace(problem=Reason.TOTAL) for last in waiting if last.text)

    def _is_total(self, record: Record) -> bool:
        dialect, text = self.table.dialect, record.text
        if not dialect or dialect.width < 2 or self.table.label is not None:
            return False
        if text and not text[0].isdigit():
            return _TOTAL.fullmatch(text) is not None
        return any(map(_TOTAL.fullmatch, (record.id, record.label)))

    def _split(self, cell: object) -> str | None:
        # The split is given by the first folder of the path.
        if self.table.columns.split == self.table.columns.text:
            return split_of_path(as_text(cell)) or "train"
        if not self.table.flag:
            return split_named(as_text(cell))
        is_set = FLAGS.get(as_label(cell).lower())
        return None if is_set is None else self.table.flag[is_set]

    def _label_of_several(self, cells: Sequence[Any]) -> tuple[str, str | None]:
        """Return the label, and any problem, of a row that has several label columns.

        The columns contain either regression targets, or a 0 or 1 for each class or tag.
        """
        table = self.table
        marks = {at: as_label(cells[at]) for at in table.columns.labels()}
        if not any(marks.values()):
            return "", None
        if table.targets == "values":
            return tag_set(marks.values()), None
        no, allowed = ("-1", ("1", "-1")) if table.no_is_minus_one else ("0", FLAGS)
        if odd := [at for at, mark in marks.items() if mark and mark.lower() not in allowed]:
            return "", (
                f"{table.column_name(odd[0])} is {marks[odd[0]]!r}, and not {no} or 1; for "
                "numbers, pass data.targets=values"
            )
        chosen = [at for at, mark in marks.items() if FLAGS.get(mark.lower())]
        tags = [table.names[at] if table.names else str(at) for at in chosen]
        return tags[0] if len(tags) == 1 else tag_set(tags), None

    def _holds_rows(self, text: str) -> bool:
        dialect, label_at = self.table.dialect, self.table.columns.label
        if not dialect or not dialect.delimiter or not isinstance(label_at, int):
            return False
        rows = [line.split(dialect.delimiter) for line in text.split("\n")]
        whole = [row for row in rows if len(row) == dialect.width]
        return sum(as_label(row[label_at]) in self._usual for row in whole) >= max(1, len(rows) - 2)


def as_label(cell: object) -> str:
    """Convert a cell to a label. A list becomes a set of tags."""
    if isinstance(cell, list):
        return tag_set(map(as_label, cell))
    return label_of_cell(as_text(cell).removeprefix(FASTTEXT))


def split_of_path(path: str) -> str | None:
    """Return the split that the first folder of a listed path is named after, or None."""
    folder, slash, _ = path.replace("\\", "/").removeprefix("./").partition("/")
    return split_named(folder, exactly=True) if slash else None


def class_names_in(tables: Sequence[Table]) -> dict[str, str]:
    """Return the class name that these files store for each label, if they store any."""
    return {label: name for table in tables for label, name in table.class_names}


def image_or_value(cell: Any) -> Any:
    """Return `IMAGE_BYTES` if the cell contains an image, and otherwise the cell's value.

    Hugging Face stores either an image's bytes or its path.
    """
    if isinstance(cell, dict) and "bytes" in cell:
        return IMAGE_BYTES if cell["bytes"] else cell.get("path")
    return IMAGE_BYTES if isinstance(cell, bytes) and not cell.isascii() else cell


def _columnar_rows(table: Table) -> Iterator[Row]:
    """Yield the rows of a Parquet or Arrow file. Unused columns and images are not read."""
    text, pair, label, *others, features = table.columns
    others += features or ()
    used = [None if table.holds == "images" else text, pair, *table.columns.labels(), *others]
    places = sorted({at for at in used if at is not None})
    labels = {number: label for number, (label, _) in enumerate(table.class_names)}

    def relabelled(cell: Any) -> Any:
        return [*map(relabelled, cell)] if isinstance(cell, list) else labels.get(cell, cell)

    for line, values, _ in columnar_rows(table.path, [table.names[at] for at in places]):
        cells = [None] * len(table.names)
        for at, value in zip(places, values, strict=True):
            cells[at] = value
        if labels and isinstance(label, int):
            cells[label] = relabelled(cells[label])
        if table.holds == "paths":
            cells[text] = image_or_value(cells[text])
        yield Row(line, cells)


def _is_comment(cells: Sequence[str], path_at: int) -> bool:
    """Return True if a row of an image list is a comment.

    Not every `#` starts a comment: `#1.jpg` is a file, and `#N/A` or `#1 grade` may come before a
    path.
    """
    names_file = path_at < len(cells) and "." in cells[path_at].strip("#.")
    first = cells[0] if cells else ""
    return first.startswith("#") and (first.startswith("# ") or not names_file)


def _wrong_width(cells: Sequence[str], width: int) -> str:
    count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
    is_quoted = any(cell.startswith("'") for cell in cells) and any(c.endswith("'") for c in cells)
    hint = "; if ' is the quote mark, pass data.quote=single" if is_quoted else ""
    return f"it has {count} where other rows have {width}{hint}"


def _typed_problem(table: Table, line: int, cells: Sequence[Any], joined: str) -> str | None:
    """Return a row's problem, among those that occur only in JSON and Parquet, or None."""
    if len(joined) > MAX_RECORD:
        raise UserError(
            f"{table.where(line)}, is over the limit of {MAX_RECORD:,} characters. Shorten it."
        )
    text, pair, label = table.columns[:3]
    if any(at is not None and isinstance(cells[at], list | dict) for at in (text, pair)):
        return "its text is a list or an object"
    if isinstance(label, int) and isinstance(cells[label], dict):
        return "its label is an object"
    if not joined.isascii() and _HALF_CHARACTER.search(joined):
        return "it holds a broken Unicode character"
    return None
