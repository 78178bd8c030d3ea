"""`left_out.csv`: every file and row that is not used, with its reason."""

from functools import partial
from pathlib import Path

from stoker.console import is_first_rank
from stoker.reports.files import write_reports
from stoker.reports.tables import write_csv
from stoker.samples.left_out import LeftOut


def write_left_out(left_out: LeftOut, folder: Path) -> None:
    """Write the file if anything is left out, or if an earlier start of the run wrote one."""
    if is_first_rank() and (left_out.listed or (folder / "left_out.csv").exists()):
        write = partial(write_csv, header=["name", "reason", "detail"], rows=left_out.listed)
        write_reports(folder, {"left_out.csv": write})
