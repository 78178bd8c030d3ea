"""Parse a list of images: lines of `path label`, or a table such as a CSV."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.console import say
from stoker.errors import UserError
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.layout import split_named
from stoker.textfile import read_text

_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_LABEL_NAMES = {"label", "labels", "class", "classname", "labelname", "category", "target"}
_SPLIT_NAMES = {"split", "set", "subset", "dataset", "phase", "partition"}
_INDEX_NAMES = {"", "id", "index", "idx", "no", "unnamed0"}


class Line(NamedTuple):
    """One image of a list file."""

    number: int
    path: str
    label: str  # Empty if there is none.
    split: str | None = None  # From a column such as `split`.
    problem: str | None = None


@dataclass(frozen=True)
class ListFormat:
    """What the user said about the file. The rest is found from its contents."""

    encoding: str | None = None
    label_column: int | str | None = None


class _Record(NamedTuple):
    number: int
    cells: list[str]
    open_quote: bool


@dataclass
class _Column:
    at: int
    name: str
    cells: list[str]

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"column {self.at}"

    def numbers_rows(self) -> bool:
        return all(map(str.isdecimal, self.cells)) and len(set(self.cells)) == len(self.cells)

    def names_splits(self) -> bool:
        return _plain_name(self.name) in _SPLIT_NAMES and any(map(split_named, set(self.cells)))


def parse_list(path: Path, given: ListFormat) -> list[Line]:
    """The paths and labels that a list file holds."""
    text = read_text(path, given.encoding)
    if not re.search(_SUFFIX, text):
        raise UserError(
            f"{path} names no image file. Each line should be like `cats/1.jpg cat` or "
            "`cats/1.jpg,cat`, with the file's suffix."
        )
    delimiter = _delimiter(text)
    if delimiter:
        try:
            return _table_lines(path, _records(text, delimiter), given.label_column)
        except csv.Error as error:
            raise UserError(f"{path} is not a list of images: {error}.") from error
    lines = [_plain_line(n, line.strip()) for n, line in enumerate(text.split("\n"), 1)]
    lines = [line for line in lines if line.path and not _is_comment(line.path, line.label)]
    if len(lines) < 2 or _is_image(lines[0].path):
        return lines
    unlabelled = not any(line.label for line in lines)
    return lines[1:] if unlabelled or _plain_name(lines[0].label) in _LABEL_NAMES else lines


def _delimiter(text: str) -> str | None:
    """The mark that stands next to the paths in a table. None for lines of `path label`."""
    start = text[:100_000]
    after = Counter(re.findall(rf'{_SUFFIX}" *([,;|\t])|{_SUFFIX} *([,;|\t])', start))
    marks = Counter({quoted or bare: count for (quoted, bare), count in after.items()})
    marks[""] = len(re.findall(rf"""{_SUFFIX}["']? +[^\s,;|]""", start))
    mark, count = marks.most_common(1)[0]
    if count:
        return mark or None
    # Nothing follows the paths: they are the last column, or the only one.
    lines = [line for line in start.split("\n") if re.search(_SUFFIX, line)]
    return next((m for m in "\t,;|" if sum(m in line for line in lines) > 0.9 * len(lines)), None)


def _plain_line(number: int, text: str) -> Line:
    fields = text.rsplit(None, 1)
    if len(fields) < 2 or _is_image(text.strip("\"'")):
        return Line(number, _unquoted(text), "")
    return Line(number, _unquoted(fields[0]), _unquoted(fields[1]))


def _records(text: str, delimiter: str) -> list[_Record]:
    """The rows that hold anything. A row is one line: no path or label has a line break."""
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        cells = next(csv.reader([line + "\n"], delimiter=delimiter, skipinitialspace=True), [""])
        record = _Record(number, [cell.strip() for cell in cells], "\n" in "".join(cells))
        if any(record.cells) and not _is_comment(*record.cells):
            records.append(record)
    return records


def _table_lines(path: Path, records: list[_Record], label_column: int | str | None) -> list[Line]:
    header, rows = _header_and_rows(path, records)
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    columns = [
        _Column(at, _cell(header, at), [_cell(row.cells, at) for row in rows])
        for at in range(width)
    ]
    paths = max(columns, key=lambda column: sum(map(_is_image, column.cells[:100])))
    splits = next((column for column in columns if column.names_splits()), None)
    others = [column for column in columns if column is not paths and column is not splits]
    labels = _label_column(path, others, label_column, has_header=bool(header))
    found = f"paths in {paths}, labels in {labels or 'no column'}"
    say("list", f"{path.name}: from line {rows[0].number}, {found}")

    lines = []
    for at, row in enumerate(rows):
        split = split_named(splits.cells[at]) if splits else None
        problem = None
        if row.open_quote:
            problem = "a quote is never closed"
        elif any(row.cells[width:]):
            problem = f"{len(row.cells)} cells where the other lines have {width}"
        elif splits and not split:
            problem = f"the split {splits.cells[at]!r} is not train, val or test"
        label = labels.cells[at] if labels else ""
        lines.append(Line(row.number, paths.cells[at], label, split, problem))
    return lines


def _header_and_rows(path: Path, records: list[_Record]) -> tuple[list[str], list[_Record]]:
    """Above the first image there may be a title, and then a header."""
    first = next((at for at, row in enumerate(records) if any(map(_is_image, row.cells))), None)
    if first is None:
        raise UserError(f"No column of {path} holds paths of images, such as cats/1.jpg.")
    filled = sum(map(bool, records[first].cells))
    values = {cell for row in records[first:] for cell in row.cells} - {""}
    for at, row in enumerate(records[:first]):
        names = [cell for cell in row.cells if cell]
        if len(names) >= max(filled - 1, min(filled, 2)):  # pandas leaves its index unnamed.
            # A line that shares a value with the data is a bad sample. pandas's 0,1 is a header.
            is_sample = not values.isdisjoint(names) and not all(map(str.isdecimal, names))
            return ([], records[at:]) if is_sample else (row.cells, records[at + 1 :])
    return [], records[first:]


def _label_column(
    path: Path, columns: list[_Column], given: int | str | None, has_header: bool
) -> _Column | None:
    if given is not None:
        choices = [column for column in columns if given in (column.name, column.at)]
        fault = f"data.label_column={given} is not a column of labels"
    else:
        filled = [column for column in columns if any(column.cells)]
        choices = (
            [column for column in filled if _plain_name(column.name) in _LABEL_NAMES]
            or [column for column in filled if not column.numbers_rows()]
            or [c for c in filled if not has_header or _plain_name(c.name) not in _INDEX_NAMES]
        )
        if not choices:
            return None
        fault = "more than one column could hold the labels"
    if len(choices) == 1:
        return choices[0]
    seen = "".join(f"\n  {c.at}  {c.name or '(no name)'}: {c.cells[0]}" for c in columns)
    raise UserError(
        f"In {path}, {fault}. Beside the paths, the columns and their first values are:{seen}\n"
        "Choose one by name or number with data.label_column."
    )


def _is_comment(first: str, *rest: str) -> bool:
    if not first.startswith("#"):
        return False
    # `#1.jpg` is a file, and `#` alone heads a column of row numbers.
    return first.startswith("# ") or not (_is_image(first) or (first == "#" and len(rest) > 1))


def _is_image(cell: str) -> bool:
    return suffix_of(cell) in SUFFIXES


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
