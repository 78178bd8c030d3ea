"""Write a task's reports safely, with no spreadsheet formulas and no private paths."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from stoker.core.console import is_first_rank, log
from stoker.core.errors import UserError
from stoker.core.paths import write_whole
from stoker.samples.info import LeftOut

_START = r"(?<![\w.:/\\~*)\]}-])(?:[A-Za-z]:[\\/]|\\\\|/(?=[^\s/]))|(?<=://)/"
# A name may contain spaces, so a path ends only at a comma or at a command's next override.
_FOLDERS = re.compile(rf"(?!/\w+>)(?:{_START})(?:(?:[^\s,]| (?!\S*=))*[\\/](?=[^\s,'\"]))?")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")

# Maps a file name to a function that writes that report to a path.
Reports = dict[str, Callable[[Path], None]]


def without_folders(text: object) -> str:
    """Return the text with each absolute path shortened to its last component."""
    return _FOLDERS.sub(".../", str(text))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically. NumPy floats keep all their digits, and Python floats six."""
    with write_whole(path) as file:
        # Excel reads a file as UTF-8 only if it starts with a byte-order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
        text.detach()


def write_columns(path: Path, columns: dict[str, list[Any]]) -> None:
    """Write a CSV file from a dict that maps each column's name to its values."""
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def number(value: np.floating) -> str:
    """Return the shortest text that parses back to the same number, or "" for NaN."""
    return str(value).removesuffix(".0") if value == value else ""


def is_formula(text: str) -> bool:
    """Return True if a spreadsheet would evaluate this cell as a formula."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _cell(value: object) -> object:
    if isinstance(value, np.floating):
        return number(value)
    if isinstance(value, float):
        return f"{value:.6g}" if value == value else ""
    return f"'{value}" if isinstance(value, str) and is_formula(value) else value


def write_reports(folder: Path, reports: Reports) -> None:
    """Write each report. A report that fails causes a warning, not an error."""
    for name, write in reports.items():
        try:
            write(folder / name)
        except Exception as error:
            log.debug(f"Writing {name} raised an error.", exc_info=error)
            cause = error if isinstance(error, UserError) else repr(error)
            log.warning(f"The report {name} is left out, but the results are valid. {cause}")
            # Remove any older copy, which could be mistaken for the current report.
            with suppress(OSError):
                (folder / name).unlink()


def write_plot(path: Path, figure: Figure, dpi: int = 110) -> None:
    """Save a figure atomically as a PNG file."""
    with write_whole(path) as file:
        figure.savefig(file, format="png", dpi=dpi)


def write_left_out(left_out: LeftOut, folder: Path) -> None:
    """Write `left_out.csv` if anything is left out, or if the run already has that file."""
    if is_first_rank() and (left_out.listed or (folder / "left_out.csv").exists()):
        write = partial(write_csv, header=["name", "reason", "detail"], rows=left_out.listed)
        write_reports(folder, {"left_out.csv": write})
