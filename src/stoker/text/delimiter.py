"""Find what separates the cells of a file, by trying each usual mark on its first rows."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from stoker.errors import UserError
from stoker.text.columns import Column
from stoker.text.header import named_header
from stoker.text.rows import Dialect, Row, delimited_rows, first_rows
from stoker.text.table import DELIMITERS, as_label
from stoker.textfile import open_lines


class Reading(NamedTuple):
    """A file's first rows, as one delimiter divides them."""

    dialect: Dialect
    rows: list[Row]  # The first ones that have the dialect's width.
    even: float  # The share of rows that do.


class _Score(NamedTuple):
    """How much a reading looks like a table. An earlier field counts for more."""

    tabular: bool
    has_header: bool
    is_tab: bool  # Texts hold commas, and hardly ever tabs.
    has_labels: bool
    even: float


def read_with(path: Path, encoding: str | None, mark: str) -> Reading:
    """Read a file's first rows with this delimiter."""
    widths = Counter(len(row.cells) for row in _read(path, encoding, Dialect(mark)))
    width = max(widths, key=lambda width: (widths[width], width), default=1)
    lines = _read(path, encoding, Dialect("")) if mark == "\t" else []
    quoted = sum(bool(re.search(r'(^|\t)"[^\t]*+(?<=")(\t|$)', row.cells[0])) for row in lines)
    dialect = Dialect(mark, width, quotes_all=quoted > 0.8 * len(lines))
    rows = _read(path, encoding, dialect)
    fitting = [
        Row(row.line, row.cells[:width])
        for row in rows
        if not row.problem and len(row.cells) >= width and not "".join(row.cells[width:]).strip()
    ]
    return Reading(dialect, fitting, len(fitting) / max(1, len(rows)))


def find_reading(path: Path, encoding: str | None, labels: Collection[str] | None) -> Reading:
    """If `labels` are given, lines that do not start with one of them are texts with no label."""
    lines = [row.cells[0] for row in _read(path, encoding, Dialect(""))]
    if not lines:
        raise UserError(f"{path} is empty. Each line needs a text and a label.")
    if lines[0].startswith("__label__") and "\t" not in lines[0]:
        return read_with(path, encoding, " ")

    readings = [read_with(path, encoding, m) for m in "\t,;|" if any(m in line for line in lines)]
    readings = [reading for reading in readings if reading.dialect.width > 1 and reading.rows]
    scores = [_score(reading) for reading in readings]
    best = [readings[at] for at, s in enumerate(scores) if s.tabular and s == max(scores)]
    is_csv = ".csv" in [suffix.lower() for suffix in path.suffixes]
    words = Column(0, "", [line.split()[0] for line in lines if line.split()])
    if labels is not None and not is_csv:  # Plain lines of text may well have a comma each.
        best = [reading for reading in best if _is_surely_table(reading, labels)]
    if len(best) == 1 and (is_csv or not _may_be_prose(best[0])):
        return best[0]
    if not best:
        if labels is not None:
            labelled = sum(word.removeprefix("__label__") in labels for word in words.values)
            if labelled > 0.5 * len(lines):
                return read_with(path, encoding, " ")
            if not (is_csv and readings):
                return read_with(path, encoding, "," if is_csv else "")
        if is_csv and len(readings) == 1:
            return readings[0]
        if not is_csv and (words.repeats() or words.is_numeric()):
            return read_with(path, encoding, " ")
    seen = "".join(f"\n  {line[:100]!r}" for line in lines[:3])
    raise UserError(
        f"In {path}, it is not clear what separates a text from its label. It starts:{seen}\n"
        f"Set data.delimiter to one of {', '.join(DELIMITERS)}, or to the mark itself. "
        "`space` is for lines of `label text`."
    )


def _score(reading: Reading) -> _Score:
    dialect, rows, even = reading
    is_tab, has_header = dialect.delimiter == "\t", named_header(rows) is not None
    columns = [Column(at, "", [row.cells[at] for row in rows]) for at in range(dialect.width)]
    # In `pos good, really` the comma is a part of the text, and no column holds bare labels.
    has_labels = any(
        column.repeats() and column.mean_length() < 0.8 * max(map(Column.mean_length, columns))
        for column in columns
    )
    tabular = has_header or is_tab or (even > 0.7 and (has_labels or len(rows) < 20))
    return _Score(tabular, has_header, is_tab, has_labels, even)


def _is_surely_table(reading: Reading, labels: Collection[str]) -> bool:
    labelled = sum(any(as_label(cell) in labels for cell in row.cells) for row in reading.rows)
    is_tab, has_header = reading.dialect.delimiter == "\t", named_header(reading.rows) is not None
    return is_tab or has_header or labelled > 0.5 * len(reading.rows)


def _may_be_prose(reading: Reading) -> bool:
    """In `pos well, fine`, the label could be `pos` or `pos well`."""
    firsts = Column(0, "", [row.cells[0] for row in reading.rows])
    spaced = all(" " in row.cells[0] and row.cells[1].startswith(" ") for row in reading.rows)
    return spaced and firsts.repeats()


def _read(path: Path, encoding: str | None, dialect: Dialect) -> list[Row]:
    with open_lines(path, encoding) as lines:
        return first_rows(delimited_rows(lines, dialect))
