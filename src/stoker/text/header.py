"""Decide which row of a delimited file, if any, names the columns."""

from collections.abc import Sequence
from pathlib import Path

from stoker.errors import UserError
from stoker.text.columns import Choice, Column, is_known_name, is_number
from stoker.text.rows import Row
from stoker.text.table import as_label

_MAX_NAME = 40  # Characters.
_MAX_TITLES = 20


def named_header(rows: list[Row], expected: Sequence[Choice] = ()) -> Row | None:
    """The row with a usual or `expected` column name, if there are only titles above it."""
    for at, row in enumerate(rows[:_MAX_TITLES]):
        cells = [cell.strip() for cell in row.cells]
        others = [other for other in rows[at + 1 :] if other.cells != row.cells]
        if _recurs(cells, others):
            return None  # A sample: a class may well be called `review`.
        named = any(is_known_name(cell) or (cell and cell in expected) for cell in cells)
        if named and max(map(len, cells)) <= _MAX_NAME:
            return row if at == 0 or sum(map(bool, cells)) > 1 else None
    return None


def starts_with_header(path: Path, rows: list[Row]) -> bool:
    """Whether a first row with no familiar name in it is a header all the same."""
    first, *rest = rows
    cells = [cell.strip() for cell in first.cells]
    numbering = [str(at) for at in range(len(cells))]
    if cells in (numbering, ["", *numbering[:-1]]):  # pandas numbers columns that have no name.
        return True
    if not rest or max(map(len, cells)) > _MAX_NAME:
        return False
    if any(map(is_number, cells)) or _recurs(cells, rest):
        return False
    columns = [
        Column(at, cell, values)
        for at, cell in enumerate(cells)
        if (values := [value for row in rest if (value := as_label(row.cells[at]))])
    ]
    over_numbers = any(column.name and column.is_numeric() for column in columns)
    texts = max(columns, key=Column.mean_length)
    words, usual = len(texts.name.split()), [len(text.split()) for text in texts.values]
    length, usual_length = len(texts.name.encode()), texts.mean_length()
    if not over_numbers and (not words or words > 2 or length > max(0.7 * usual_length, 12)):
        return False
    if over_numbers and words <= 2 and length <= max(0.3 * usual_length, 12):
        return True
    if words == 1 and usual.count(1) < 0.05 * len(usual):
        return True
    raise UserError(
        f"In {path}, line {first.line} could be a header or a sample: {cells}. "
        f"The next is {[cell[:60] for cell in rest[0].cells]}. "
        "Pass data.header=true or data.header=false."
    )


def _recurs(cells: list[str], rows: list[Row]) -> bool:
    """Whether a cell's value comes again in its column, as a label does and a name does not."""
    return any(
        cell and cell == row.cells[at].strip() for at, cell in enumerate(cells) for row in rows
    )
