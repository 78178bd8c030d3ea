"""Write a task's reports. One that fails costs neither the result nor the others."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from stoker.console import is_first_rank, log
from stoker.errors import UserError
from stoker.paths import write_whole
from stoker.reports.tables import write_csv
from stoker.samples.left_out import LeftOut

Reports = dict[str, Callable[[Path], None]]  # By file name, a function that writes it to a path.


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
