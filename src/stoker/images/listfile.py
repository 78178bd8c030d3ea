"""Parse a list of images: lines of `path label`, or a table such as a CSV."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stoker.errors import UserError
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.layout import split_named
from stoker.textfile import read_text

_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(SUFFIXES)))})"
_LABEL_NAMES = {"label", "labels", "class", "classname", "labelname", "category", "target"}
_SPLIT_NAMES = {"split", "set", "subset", "dataset", "phase", "partition"}

_Record = tuple[int, list[str]]  # The line number and the cells.


class Line(NamedTuple):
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


def parse_list(path: Path, given: ListFormat) -> list[Line]:
    text = read_text(path, given.encoding)
    if not re.search(_SUFFIX, text):
        raise UserError(
            f"{path} names no image file. Each line should be like `cats/1.jpg cat` or "
            "`cats/1.jpg,cat`, with the file's suffix."
        )
    delimiter = _delimiter(text)
    if delimiter:
        return _table_lines(path, _records(path, text, delimiter), given.label_column)
    lines = [_plain_line(n, line.strip()) for n, line in enumerate(text.split("\n"), 1)]
    lines = [line for line in lines if line.path and not _is_comment(line.path, line.label)]
    has_header = bool(lines) and _plain_name(lines[0].label) in _LABEL_NAMES
    return lines[1:] if has_header and not _is_image(lines[0].path) else lines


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


def _records(path: Path, text: str, delimiter: str) -> list[_Record]:
    """The rows that hold anything. A row is one line: no path or label has a line break."""
    records = []
    for number, line in enumerate(io.StringIO(text), 1):
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise UserError(f"{path}, line {number}: {error}. Mend or remove it.") from error
        cells = [cell.strip() for cell in cells]
        if any(cells) and not _is_comment(*cells):
            records.append((number, cells))
    return records


def _table_lines(path: Path, records: list[_Record], label_column: int | str | None) -> list[Line]:
    # Above the first image there may be a title, and then a header.
    first = next((i for i, (_, cells) in enumerate(records) if any(map(_is_image, cells))), None)
    if first is None:
        raise UserError(f"No column of {path} holds paths of images, such as cats/1.jpg.")
    width = len(records[first][1])
    above = [i for i in range(first) if sum(map(bool, records[i][1])) >= min(2, width - 1)]
    top = next((i for i in above if len(records[i][1]) >= width - 1), None)
    header, rows = ([], records[first:]) if top is None else (records[top][1], records[top + 1 :])
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    columns = [[_cell(cells, column) for _, cells in rows] for column in range(width)]
    names = [_cell(header, column) for column in range(width)]

    path_at = max(range(width), key=lambda column: sum(map(_is_image, columns[column][:100])))
    split_at = next(
        (
            column
            for column in range(width)
            if _plain_name(names[column]) in _SPLIT_NAMES
            and any(map(split_named, set(columns[column])))
        ),
        None,
    )
    others = [column for column in range(width) if column not in (path_at, split_at)]
    label_at = _label_column(path, names, columns, others, label_column)

    lines = []
    for number, cells in rows:
        split = split_named(_cell(cells, split_at))
        problem = None
        if any(cells[width:]):
            problem = f"{len(cells)} cells where the other lines have {width}"
        elif split_at is not None and not split:
            problem = f"the split {_cell(cells, split_at)!r} is not train, val or test"
        lines.append(Line(number, _cell(cells, path_at), _cell(cells, label_at), split, problem))
    return lines


def _label_column(
    path: Path,
    names: list[str],
    columns: list[list[str]],
    others: list[int],
    given: int | str | None,
) -> int | None:
    if given is None:
        others = [column for column in others if any(columns[column])]
        named = [column for column in others if _plain_name(names[column]) in _LABEL_NAMES]
        choices = named or [column for column in others if not _is_row_number(columns[column])]
        if not choices and not any(names):  # Such as two lines, labelled 0 and 1.
            choices = others
        if len(choices) <= 1:
            return choices[0] if choices else None
        fault = "more than one column could hold the labels"
    else:
        if given in names:
            return names.index(str(given))
        if given in others:
            return int(given)
        fault = f"data.label_column={given} is not a column of labels"
    seen = "\n".join(
        f"  {c}  {names[c] or '(no name)'}: {columns[c][0]}" for c in range(len(names))
    )
    raise UserError(
        f"In {path}, {fault}. The columns, with their first values, are:\n{seen}\n"
        "Choose one by name or number with data.label_column."
    )


def _is_row_number(column: list[str]) -> bool:
    """True for an index such as pandas writes, where every row has a number of its own."""
    return all(map(str.isdecimal, column)) and len(set(column)) == len(column)


def _is_comment(first: str, *rest: str) -> bool:
    if not first.startswith("#"):
        return False
    # `#1.jpg` is a file, and `#` alone heads a column of row numbers.
    return first.startswith("# ") or not (_is_image(first) or (first == "#" and len(rest) > 1))


def _is_image(cell: str) -> bool:
    return suffix_of(cell) in SUFFIXES


def _cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
