"""Find a delimited file's separator, and the row that names its columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from stoker.core.errors import UserError
from stoker.readers.tables.columns import Column, Needs, is_known_name, is_text_name
from stoker.readers.tables.rows import (
    FASTTEXT,
    Dialect,
    Row,
    delimited_rows,
    first_rows,
    open_lines,
)
from stoker.readers.tables.table import DELIMITERS, as_label
from stoker.samples.labels import is_number

# The maximum length of a column name, in characters.
_MAX_NAME = 40
MAX_TITLES = 20
_PATH_NAME = re.compile(r"(image|img|file)?[-_ ]?(name|path|id|image|file)", re.IGNORECASE)

_MARKS = "\t,;|"
# Excel allows a first line that names the delimiter.
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*')


def typed_header(rows: list[Row], names: Collection[str]) -> Row | None:
    """Return the row that contains a column name that the user gave, or None.

    Naming a column implies that the table has a header.
    """
    wanted = {name.lower() for name in names}
    named = (r for r in rows[:MAX_TITLES] if wanted & {cell.strip().lower() for cell in r.cells})
    return next(named, None)


def named_header(rows: list[Row], expected: Collection[str] = ()) -> Row | None:
    """Return the row with a usual or `expected` column name, if only titles are above it."""
    for at, row in enumerate(rows[:MAX_TITLES]):
        cells = [cell.strip() for cell in row.cells]
        # With one column, any line looks like a title, so only a blank line sets a header apart.
        if len(cells) == 1:
            stands_apart = at == 0 or rows[at - 1].line < row.line - 1
            if stands_apart and (cells[0] in expected or is_text_name(cells[0])):
                return row
            continue
        if _recurs(cells, [other for other in rows[at + 1 :] if other.cells != row.cells]):
            # This row is a sample. A class may well be called `review`.
            return None
        named = sum(is_known_name(cell) or (cell != "" and cell in expected) for cell in cells)
        if named and max(map(len, cells)) <= _MAX_NAME:
            is_below_titles = all(_filled(above) < _filled(row) for above in rows[:at])
            if at == 0 or (_filled(row) > 1 and (named > 1 or is_below_titles)):
                return row
    return None


def unfamiliar_header(path: Path, rows: list[Row]) -> Row | None:
    """Find a header that has no usual column name.

    The candidates are the first row, and the first row below titles or a blank line.
    """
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
    """Return the header of a list of images (or None), and the line of its first sample.

    Titles may come before both.
    """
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
    # Ids whose images are missing look like titles. Such ids usually contain digits, and a header
    # does not.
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
    """Return True if the cells are 0, 1, 2 and so on, as pandas writes for unnamed columns."""
    numbering = [str(at) for at in range(len(cells))]
    return cells in (numbering, ["", *numbering[:-1]])


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _recurs(cells: list[str], rows: list[Row]) -> bool:
    """Return True if a cell's value recurs in its column. Labels recur, and column names do not."""
    return any(
        cell and cell == row.cells[at].strip() for at, cell in enumerate(cells) for row in rows
    )


class Reading(NamedTuple):
    """A file's first rows, split with one candidate delimiter."""

    dialect: Dialect
    # The rows that have the dialect's width.
    rows: list[Row]
    every_row: list[Row]

    @property
    def even(self) -> float:
        return len(self.rows) / max(1, len(self.every_row))


class _Score(NamedTuple):
    """A measure of how much a reading looks like a table. Earlier fields take precedence."""

    tabular: bool
    has_header: bool
    # Texts often contain commas, and hardly ever tabs.
    is_tab: bool
    has_labels: bool
    even: float


@dataclass(frozen=True)
class DelimitedFile:
    """A text file whose delimiter has yet to be found."""

    path: Path
    encoding: str | None
    quote: str

    @cached_property
    def lines(self) -> list[str]:
        return [row.cells[0] for row in self._read(Dialect(""))]

    def read_with(self, mark: str, path_end: str | None = None) -> Reading:
        """Read the first rows with the delimiter `mark`.

        `path_end` is the pattern of image suffixes, and is given only for a list of images.
        """
        dialect = Dialect(mark, quote=self.quote, path_end=path_end, quotes_all=bool(path_end))
        first_try = self._read(dialect)
        rows = [row for row in first_try if not (path_end and row.cells[0][:1] == "#")]
        widths = Counter(len(row.cells) for row in rows or first_try)
        dialect = replace(dialect, width=max(widths, key=lambda n: (widths[n], n), default=1))
        # Reading again with a known width would change no row.
        if mark in (",", ";") and len(widths) == 1:
            return reading_of(dialect, first_try)
        if mark == "\t" and not path_end:
            lines = self.lines
            quoted = sum(bool(re.search(r'(^|\t)"[^\t]*+(?<=")(\t|$)', line)) for line in lines)
            dialect = replace(dialect, quotes_all=quoted > 0.8 * len(lines) or self.quote != '"')
        return reading_of(dialect, self._read(dialect))

    def of_paths(self, is_image: Callable[[str], bool], path_end: str) -> Reading | None:
        """Return the reading in which the most rows name an image, or None if no row does."""
        readings = [self.read_with(mark, path_end) for mark in (*self._marks(), " ")]
        hits = [
            sum(
                any(is_image(cell.strip()) for cell in row.cells) for row in reading.every_row[:200]
            )
            for reading in readings
        ]
        ranked = [
            (n, reading.dialect.width > 1, -at)
            for at, (n, reading) in enumerate(zip(hits, readings, strict=True))
        ]
        return readings[ranked.index(max(ranked))] if any(hits) else None

    def of_texts(self, needs: Needs, labels: Collection[str], names: Collection[str]) -> Reading:
        """Return the most likely reading of a file of texts.

        `labels` and `names` are the labels and column names of the training table. They help with a
        split that may have no labels.
        """
        lines, is_csv = self.lines, ".csv" in [suffix.lower() for suffix in self.path.suffixes]
        if not lines:
            raise UserError(f"{self.path} is empty. Each line needs a text and a label.")
        is_fasttext = any(word.startswith(FASTTEXT) for word in lines[0].split())
        if is_fasttext and "\t" not in lines[0] and not is_csv:
            return self.read_with(" ")
        may_be_one_column = needs != "labels" and is_csv and any("," not in x for x in lines[:3])
        if may_be_one_column and named_header(self._one_column().rows[:3], names):
            return self._one_column()

        readings = [self.read_with(mark) for mark in self._marks()]
        readings = [reading for reading in readings if reading.dialect.width > 1 and reading.rows]
        scores = [_score(reading) for reading in readings]
        best = [readings[at] for at, s in enumerate(scores) if s.tabular and s == max(scores)]
        # Plain lines of text may each contain a comma without being a table.
        if needs != "labels" and not is_csv:
            known = labels if needs == "maybe" else ()
            best = [reading for reading in best if _is_surely_table(reading, known, names)]
        if len(best) == 1 and (is_csv or not _may_be_prose(best[0])):
            return best[0]
        words = Column(0, "", [line.split()[0] for line in lines if line.split()])
        if (
            not best
            and needs == "maybe"
            and sum(w in labels for w in words.values) > len(lines) / 2
        ):
            return self.read_with(" ")
        if not best and needs != "labels" and not (is_csv and readings):
            return self._one_column() if is_csv else self.read_with("")
        if not best and is_csv and len(readings) == 1:
            return readings[0]
        if not best and not is_csv and (words.repeats() or words.is_numeric()):
            return self.read_with(" ")
        seen = "".join(f"\n  {line[:100]!r}" for line in lines[:3])
        raise UserError(
            f"In {self.path}, it is not clear what separates a text from its label. "
            f"It starts:{seen}\nSet data.delimiter to one of {', '.join(DELIMITERS)}, or to the "
            "mark itself. `space` is for lines of `label text`."
        )

    def _marks(self) -> list[str]:
        """Return the candidate delimiters, which occur near the top or in many lines."""
        lines = self.lines
        return [
            mark
            for mark in _MARKS
            if mark in "".join(lines[:MAX_TITLES])
            or 10 * sum(mark in x for x in lines) > len(lines)
        ]

    def _one_column(self) -> Reading:
        dialect = Dialect(",", 1, quote=self.quote)
        return reading_of(dialect, self._read(dialect))

    def _read(self, dialect: Dialect) -> list[Row]:
        with open_lines(self.path, self.encoding) as lines:
            if (first := next(lines, "")) and not EXCEL_HINT.fullmatch(first.strip("\n")):
                lines.put_back([first])
            return first_rows(delimited_rows(lines, dialect))


def reading_of(dialect: Dialect, rows: list[Row]) -> Reading:
    """Return a `Reading` that separates the rows of the dialect's width from the other rows."""
    width = dialect.width
    fitting = [
        Row(row.line, row.cells[:width])
        for row in rows
        if not row.problem and len(row.cells) >= width and not "".join(row.cells[width:]).strip()
    ]
    return Reading(dialect, fitting, rows)


def _score(reading: Reading) -> _Score:
    dialect, rows, _ = reading
    is_tab, has_header = dialect.delimiter == "\t", named_header(rows) is not None
    columns = [Column(at, "", [row.cells[at] for row in rows]) for at in range(dialect.width)]
    # In `pos good, really` the comma is a part of the text, and no column holds bare labels.
    has_labels = any(
        column.repeats() and column.mean_length() < 0.8 * max(map(Column.mean_length, columns))
        for column in columns
    )
    tabular = has_header or is_tab or (reading.even > 0.7 and (has_labels or len(rows) < 20))
    return _Score(tabular, has_header, is_tab, has_labels, reading.even)


def _is_surely_table(reading: Reading, labels: Collection[str], names: Collection[str]) -> bool:
    labelled = sum(any(as_label(cell) in labels for cell in row.cells) for row in reading.rows)
    header = named_header(reading.rows, names)
    # `Yes, no` and `Great review, thanks` are texts, so here every cell of a header must be a usual
    # column name.
    has_header = header is not None and all(
        not cell.strip() or cell.strip() in names or (is_known_name(cell) and " " not in cell)
        for cell in header.cells
    )
    is_tab = reading.dialect.delimiter == "\t"
    return is_tab or has_header or labelled > 0.5 * len(reading.rows)


def _may_be_prose(reading: Reading) -> bool:
    """Return True if the delimiter may be punctuation in lines of `label text`.

    In `pos well, fine`, the label could be `pos` or `pos well`.
    """
    firsts = Column(0, "", [row.cells[0] for row in reading.rows])
    spaced = all(" " in row.cells[0] and row.cells[1].startswith(" ") for row in reading.rows)
    return spaced and firsts.repeats()
