"""Decide which row of a delimited file or a sheet, if any, names the columns."""

import re
from collections.abc import Callable, Collection
from itertools import pairwise
from pathlib import Path

from stoker.errors import UserError
from stoker.samples.labels import is_number
from stoker.tables.columns import Column, is_known_name, is_text_name
from stoker.tables.rows import Row
from stoker.tables.table import as_label

_MAX_NAME = 40  # Characters.
MAX_TITLES = 20
_PATH_NAME = re.compile(r"(image|img|file)?[-_ ]?(name|path|id|image|file)", re.IGNORECASE)


def typed_header(rows: list[Row], names: Collection[str]) -> Row | None:
    """The row that holds a name that the user gave. To name a column implies a header."""
    wanted = {name.lower() for name in names}
    named = (r for r in rows[:MAX_TITLES] if wanted & {cell.strip().lower() for cell in r.cells})
    return next(named, None)


def named_header(rows: list[Row], expected: Collection[str] = ()) -> Row | None:
    """The row with a usual or `expected` column name, if there are only titles above it."""
    for at, row in enumerate(rows[:MAX_TITLES]):
        cells = [cell.strip() for cell in row.cells]
        if len(cells) == 1:  # Any line looks like a title here, so only a gap sets a header apart.
            stands_apart = at == 0 or rows[at - 1].line < row.line - 1
            if stands_apart and (cells[0] in expected or is_text_name(cells[0])):
                return row
            continue
        if _recurs(cells, [other for other in rows[at + 1 :] if other.cells != row.cells]):
            return None  # A sample: a class may well be called `review`.
        named = sum(is_known_name(cell) or (cell != "" and cell in expected) for cell in cells)
        if named and max(map(len, cells)) <= _MAX_NAME:
            is_below_titles = all(_filled(above) < _filled(row) for above in rows[:at])
            if at == 0 or (_filled(row) > 1 and (named > 1 or is_below_titles)):
                return row
    return None


def unfamiliar_header(path: Path, rows: list[Row]) -> Row | None:
    """A header with no usual name in it: the first row, or the first below titles or a gap."""
    below_titles = next((at for at, row in enumerate(rows[:MAX_TITLES]) if _filled(row) > 1), 0)
    gaps = (at for at, (a, b) in enumerate(pairwise(rows[:5]), 1) if b.line > a.line + 1)
    is_spaced_out = rows[-1].line - rows[0].line > 1.8 * len(rows)
    below_gap = 0 if is_spaced_out else next(gaps, 0)
    for start in sorted({0, below_titles, below_gap}, reverse=True):
        has_samples_above = any(_recurs([*row.cells], rows[start:]) for row in rows[:start])
        if not has_samples_above and _starts_with_header(path, rows[start:]):
            return rows[start]
    return None


def header_of_list(rows: list[Row], is_image: Callable[[str], bool]) -> tuple[Row | None, int]:
    """In a list of images, the header and the first sample's line. Titles may come before both."""
    first = next(at for at, row in enumerate(rows) if any(is_image(c.strip()) for c in row.cells))
    filled = _filled(rows[first])
    values = {cell.strip() for row in rows[first:] for cell in row.cells} - {""}
    # pandas leaves its index unnamed.
    wide = [row for row in rows[:first] if _filled(row) >= max(filled - 1, min(filled, 2))]
    for at, row in enumerate(wide):
        names = [cell.strip() for cell in row.cells if cell.strip()]
        # A line that shares a value with the data is a bad sample. pandas's 0,1 is a header.
        is_named = any(map(_PATH_NAME.fullmatch, names)) or all(map(str.isdecimal, names))
        if not values.isdisjoint(names) and not is_named:
            return (wide[at - 1] if at else None), row.line
    # Ids whose images are missing look like titles. A header has no number, and they mostly do.
    plain = [row for row in wide if not any(map(str.isdigit, "".join(row.cells)))]
    if headers := plain[-1:] or (wide[:1] if filled > 1 else []):
        return headers[0], headers[0].line + 1
    return None, (wide or rows[first:])[0].line


def _starts_with_header(path: Path, rows: list[Row]) -> bool:
    first, *rest = rows
    cells = [cell.strip() for cell in first.cells]
    if _numbers_columns(cells):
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


def _numbers_columns(cells: list[str]) -> bool:
    """pandas numbers the columns that have no name."""
    numbering = [str(at) for at in range(len(cells))]
    return cells in (numbering, ["", *numbering[:-1]])


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _recurs(cells: list[str], rows: list[Row]) -> bool:
    """Whether a cell's value comes again in its column, as a label does and a name does not."""
    return any(
        cell and cell == row.cells[at].strip() for at, cell in enumerate(cells) for row in rows
    )
