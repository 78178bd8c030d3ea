"""Write a report's tables and plots. One that fails costs neither the result nor the others."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from matplotlib.figure import Figure

from stoker.console import log
from stoker.errors import UserError
from stoker.writing import write_whole

Reports = dict[str, Callable[[Path], None]]  # By file name, a function that writes it to a path.

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def write_reports(folder: Path, reports: Reports) -> None:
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
    with write_whole(path) as file:
        figure.savefig(file, format="png", dpi=dpi)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A CSV that opens properly in a spreadsheet, and in which text stays text."""
    with write_whole(path) as file:
        # Excel takes a file for UTF-8 only if it starts with a byte-order mark.
        text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)
        text.detach()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}" if value == value else ""
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
