"""Find what separates the cells of a file, by trying each usual mark on its first rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stoker.errors import UserError
from stoker.tables.columns import Column, Needs, is_known_name
from stoker.tables.header import MAX_TITLES, named_header
from stoker.tables.rows import FASTTEXT, Dialect, Row, delimited_rows, first_rows
from stoker.tables.table import DELIMITERS, as_label
from stoker.tables.textfile import open_lines

_MARKS = "\t,;|"
EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*')  # A first line that names the delimiter.


class Reading(NamedTuple):
    """A file's first rows, as one delimiter divides them."""

    dialect: Dialect
    rows: list[Row]  # Those that have the dialect's width.
    every_row: list[Row]

    @property
    def even(self) -> float:
        return len(self.rows) / max(1, len(self.every_row))


class _Score(NamedTuple):
    """How much a reading looks like a table. An earlier field counts for more."""

    tabular: bool
    has_header: bool
    is_tab: bool  # Texts hold commas, and hardly ever tabs.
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
        """`path_end` is given for a list of images."""
        dialect = Dialect(mark, quote=self.quote, path_end=path_end, quotes_all=bool(path_end))
        first_try = self._read(dialect)
        rows = [row for row in first_try if not (path_end and row.cells[0][:1] == "#")]
        widths = Counter(len(row.cells) for row in rows or first_try)
        dialect = replace(dialect, width=max(widths, key=lambda n: (widths[n], n), default=1))
        if mark in (",", ";") and len(widths) == 1:  # To know the width would change no row.
            return reading_of(dialect, first_try)
        if mark == "\t" and not path_end:
            lines = self.lines
            quoted = sum(bool(re.search(r'(^|\t)"[^\t]*+(?<=")(\t|$)', line)) for line in lines)
            dialect = replace(dialect, quotes_all=quoted > 0.8 * len(lines) or self.quote != '"')
        return reading_of(dialect, self._read(dialect))

    def of_paths(self, is_image: Callable[[str], bool], path_end: str) -> Reading | None:
        """The reading in which the most rows name an image, if any does."""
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
        """`labels` and `names` are those of training, for a split that may have no labels."""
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
        if needs != "labels" and not is_csv:  # Plain lines of text may well have a comma each.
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
        """Those that could divide every row: they are near the top, or in many lines."""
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
    """Sort out the rows that do not have the dialect's width."""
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
    # `Yes, no` and `Great review, thanks` are texts. A header of plain lines is all usual names.
    has_header = header is not None and all(
        not cell.strip() or cell.strip() in names or (is_known_name(cell) and " " not in cell)
        for cell in header.cells
    )
    is_tab = reading.dialect.delimiter == "\t"
    return is_tab or has_header or labelled > 0.5 * len(reading.rows)


def _may_be_prose(reading: Reading) -> bool:
    """In `pos well, fine`, the label could be `pos` or `pos well`."""
    firsts = Column(0, "", [row.cells[0] for row in reading.rows])
    spaced = all(" " in row.cells[0] and row.cells[1].startswith(" ") for row in reading.rows)
    return spaced and firsts.repeats()
