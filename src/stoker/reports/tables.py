"""Write a CSV that opens properly in a spreadsheet, and in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.paths import write_whole

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table, whole or not at all. NumPy's floats keep all their digits, Python's six."""
    with write_whole(path) as file:
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
        text.detach()


def write_columns(path: Path, columns: dict[str, list[Any]]) -> None:
    """The same, from each column's name and values."""
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def number(value: np.floating) -> str:
    """The shortest text that gives the same number back. A gap is empty."""
    return str(value).removesuffix(".0") if value == value else ""


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run this cell."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _cell(value: object) -> object:
    if isinstance(value, np.floating):
        return number(value)
    if isinstance(value, float):
        return f"{value:.6g}" if value == value else ""
    return f"'{value}" if isinstance(value, str) and is_formula(value) else value
