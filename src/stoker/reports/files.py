"""Write a task's reports safely: as text that stays text, and with no private paths."""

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
# A name may hold spaces, so a path ends only at a comma or at a command's next word.
_FOLDERS = re.compile(rf"(?:{_START})(?:(?:[^\s,]| (?!\S*=))*[\\/](?=[^\s,'\"]))?")

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?")

Reports = dict[str, Callable[[Path], None]]  # By file name, a function that writes it to a path.


def without_folders(text: object) -> str:
    """The text, with only the last name of each absolute path."""
    return _FOLDERS.sub(".../", str(text))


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


def write_reports(folder: Path, reports: Reports) -> None:
    """Write each report. One that fails is a warning."""
    for name, write in reports.items():
        try:
            write(folder / name)
        except Exception as error:
            log.debug(f"Writing {name} raised an error.", exc_info=error)
            cause = error if isinstance(error, UserError) else repr(error)
            log.warning(f"The report {name} is left out, and the results stand. {cause}")
            with suppress(OSError):  # That of an earlier start would pass for this one's.
                (folder / name).unlink()


def write_plot(path: Path, figure: Figure, dpi: int = 110) -> None:
    """Save a figure as a PNG, whole or not at all."""
    with write_whole(path) as file:
        figure.savefig(file, format="png", dpi=dpi)


def write_left_out(left_out: LeftOut, folder: Path) -> None:
    """Write the file if anything is left out, or if an earlier start of the run wrote one."""
    if is_first_rank() and (left_out.listed or (folder / "left_out.csv").exists()):
        write = partial(write_csv, header=["name", "reason", "detail"], rows=left_out.listed)
        write_reports(folder, {"left_out.csv": write})
