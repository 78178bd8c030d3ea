"""`out_of_fold.csv` and `suspects.csv`, from each fold's scores for its held-out samples."""

import csv
import heapq
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path

from stoker.reports.files import write_reports
from stoker.reports.ranking import Entry, Job
from stoker.reports.tables import write_csv
from stoker.tables.textfile import MAX_RECORD

SUSPECT_SHARE, LEAST_SUSPECTS = 0.1, 100
_FILES = ("out_of_fold.csv", "suspects.csv")
_DOUBT, _ROW = 4, 5  # Columns of `held_out.csv`.


def write_out_of_fold(entry: Entry, folder: Path) -> list[tuple[str, str]]:
    """From the first seed that has all its folds. This returns what there is to say of it."""
    for name in _FILES:  # Those of an earlier command would pass for this one's.
        with suppress(OSError):
            (folder / name).unlink()
    by_seed: dict[str | None, dict[int, Job]] = {}
    for job in entry.finished:
        if (fold := job.result.get("fold")) and (folder / job.name / "held_out.csv").exists():
            by_seed.setdefault(job.settings.get("seed"), {})[fold["number"]] = job
    if not by_seed:
        return []
    seed, jobs = max(by_seed.items(), key=lambda item: len(item[1]))
    folds = next(iter(jobs.values())).result["fold"]["of"]
    if len(jobs) < folds:
        if len({job.settings.get("data.fold") for job in entry.jobs}) == 1:
            return []
        return [
            ("folds", f"out_of_fold.csv needs all {folds} folds, and {len(jobs)} have finished")
        ]

    paths = [folder / job.name / "held_out.csv" for job in jobs.values()]
    header, count = next(_rows(paths[0])), sum(1 for _ in _merged(paths))
    versions = {job.result["data"].get("version") for job in jobs.values()}
    is_one_dataset = len([*filter(None, versions)]) <= 1
    if not is_one_dataset or count > sum(1 for _ in groupby(row[_ROW] for row in _merged(paths))):
        return [("folds", "out_of_fold.csv needs the folds of one partition, and these are not")]
    doubted = (row for row in _merged(paths) if float(row[_DOUBT] or 0) > 0)
    limit = max(LEAST_SUSPECTS, round(SUSPECT_SHARE * count))
    suspects = heapq.nlargest(limit, doubted, key=lambda row: float(row[_DOUBT]))
    tables = zip(_FILES, (_merged(paths), suspects), strict=True)
    write_reports(folder, {n: partial(write_csv, header=header, rows=rows) for n, rows in tables})

    whose = f" of seed {seed}" if len(by_seed) > 1 else ""
    text = f"out_of_fold.csv has {count:,} samples{whose}, and suspects.csv the {len(suspects):,}"
    held_out = sum(job.result["data"]["counts"]["val"] for job in jobs.values())
    short = f"; {held_out - count:,} were not scored, by trainer.limit_val_batches" * (
        count < held_out
    )
    return [("folds", f"{text} whose labels are most in doubt{short}")]


def _merged(paths: list[Path]) -> Iterator[list[str]]:
    """Every fold's rows, in the order of the training data."""
    readers = [_rows(path) for path in paths]
    for reader in readers:
        next(reader)
    return heapq.merge(*readers, key=lambda row: int(row[_ROW]))


def _rows(path: Path) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
    with open(path, encoding="utf-8-sig", newline="") as file:
        yield from csv.reader(file)
