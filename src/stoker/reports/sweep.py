"""A sweep's reports: the ranked table, the plot, the HTML page and out-of-fold predictions."""

import csv
import heapq
import io
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker.core.console import as_command, figure, log, own_command, say, size
from stoker.readers.tables.rows import MAX_RECORD
from stoker.reports.files import Reports, without_folders, write_csv, write_plot, write_reports
from stoker.reports.page import say_report, write_page
from stoker.reports.plots import legible, literal
from stoker.reports.ranking import Entry, Job, Ranking

SUSPECT_SHARE, LEAST_SUSPECTS = 0.1, 100
_FILES = ("out_of_fold.csv", "suspects.csv")
_DOUBT, _ROW = 4, 5  # Column indices in `held_out.csv`.

# The best setting is compared with this many runners-up.
_COMPARED = 5
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples_per_s": ("samples/s", "{:,.0f}".format),
    "wait_share": ("wait", "{:.1%}".format),
    "first_batch_s": ("first batch", "{:.2f} s".format),
    "peak_memory_bytes": ("memory", size),
    "metric": ("", figure),
}


def write_out_of_fold(entry: Entry, folder: Path) -> list[tuple[str, str]]:
    """Write `out_of_fold.csv` and `suspects.csv` from the first seed that has all its folds.

    Returns the lines to print, as pairs of a topic and a text.
    """
    # Remove the files of an earlier command, which could be mistaken for current results.
    for name in _FILES:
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
    """Merge the rows of all folds into the order of the training data."""
    readers = [_rows(path) for path in paths]
    for reader in readers:
        next(reader)
    return heapq.merge(*readers, key=lambda row: int(row[_ROW]))


def _rows(path: Path) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD))
    with open(path, encoding="utf-8-sig", newline="") as file:
        yield from csv.reader(file)


def report_sweep(
    jobs: list[Job], folder: Path, typed: Sequence[str] = (), is_search: bool = False
) -> None:
    """Print the ranked table and the conclusion, and write the sweep's files.

    `typed` contains the overrides from the command line.
    """
    ranking = Ranking(jobs, is_search)
    header, rows = _table(ranking)
    log.info(f"\n{_as_text(header, rows)}")
    failures = []
    for job in jobs:
        if not job.finished:
            cause = job.result.get("error", "").partition("\n")[0]
            failures.append((job.result["status"], f"job {job.name}: {cause}"))
    answer = [*failures, *(_answer(ranking) if ranking.winners() else ())]
    if ranking.winners():
        answer += write_out_of_fold(ranking.simplest(), folder)
    winning = _winning_command(ranking, typed) if is_search and ranking.winners() else None
    page: dict[str, Any] = {
        "winning": winning,
        "command": own_command(["-m", *typed]),
        "answer": answer,
        "header": header,
        "rows": [[*map(without_folders, row)] for row in rows],
    }
    files: Reports = {
        "sweep.csv": partial(_write_csv, ranking),
        "sweep.png": partial(_plot, ranking),
        "report.html": partial(write_page, template="sweep.html", **page),
    }
    write_reports(folder, files)
    for topic, text in answer:
        say(topic, text)
    if (folder / "sweep.csv").exists():
        say("saved", str(folder / "sweep.csv"))
        say_report(folder)
    if winning:
        say("command", winning)


def _answer(ranking: Ranking) -> Iterator[tuple[str, str]]:
    ranked, first = [entry for entry in ranking.entries if entry.rank], ranking.winners()
    best = ranking.simplest()
    chosen = _as_typed(best)
    if ranking.keys:
        yield "ranked", f"by {ranking.metric if ranking.by == 'metric' else 'speed'}"
        if len(first) > 1:
            which = f"all {len(first)}" if len(first) > 2 else "both"
            which = which if len(first) == len(ranked) else f"the best {len(first)}"
            yield "tie", f"{which} are within noise of each other"
        if ranking.is_search:
            yield "winner", f"{chosen} ({ranking.metric} {figure(best.mean(ranking.by))})"
        elif len(first) > 1:
            why = "simplest" if ranking.only_loader else "first"
            yield "keep", f"{chosen} (the {'best mean' if ranking.by == 'metric' else why} of them)"
        elif len(ranked) > 1 and not any(entry.error for entry in ranked):
            yield "leader", f"{chosen} (its lead may be noise: add seed=0,1,2 to tell)"
        else:
            yield "winner", chosen
    if ranking.by != "metric":
        return
    for other in ranked[1 : 1 + _COMPARED]:
        if paired := ranking.difference(best, other):
            low, high = (figure(paired.mean + side * paired.margin) for side in (-1, 1))
            by = " and ".join(key.lstrip("+") for key in ranking.repeat_keys)
            yield (
                "versus",
                f"{_as_typed(other)}: the mean difference is {figure(paired.mean)}, with a 95% "
                f"interval of {low} to {high}, over {paired.pairs} pairs by {by}",
            )
    tested = best.scores(re.sub(r"^val", "test", ranking.metric)) or best.scores("test")
    if len(values := best.values("metric")) > 1:
        for name, scores in ({ranking.metric: values} | tested).items():
            spread = (
                f"a standard deviation of {figure(statistics.stdev(scores))}"
                if scores[1:]
                else "no spread"
            )
            mean = figure(statistics.fmean(scores))
            yield "mean", f"{name} {mean}, with {spread} over {len(scores)} jobs"
    elif ranking.is_search and tested:
        yield "test", ", ".join(f"{name} {figure(scores[0])}" for name, scores in tested.items())


def _as_typed(entry: Entry) -> str:
    return as_command(f"{key}={_unquoted(value)}" for key, value in entry.settings.items())


def _winning_command(ranking: Ranking, typed: Sequence[str]) -> str:
    """Return the command for one run of the winning settings, on the first seed or fold."""
    job = ranking.simplest().finished[0]
    # Trials skip the test split, so their limit on test batches is replaced by the user's.
    left_out = ("run_dir", "sweep", "trainer.limit_test_batches")
    kept = [item for item in job.overrides if item.partition("=")[0] not in left_out]
    kept += [item for item in typed if item.startswith(left_out[-1])]
    return own_command(re.sub(r"='([\w.:-]*[/\\][\w./\\-]*)'$", r"=\1", item) for item in kept)


def _table(ranking: Ranking) -> tuple[list[str], list[list[str]]]:
    figures = {n: f for n, f in _FIGURES.items() if any(e.values(n) for e in ranking.entries)}
    titles = [title or ranking.metric for title, _ in figures.values()]
    keys, rows = [key.removeprefix("loader.") for key in ranking.keys], []
    for entry in ranking.entries:
        shown = []
        for name, (_, form) in figures.items():
            mean = entry.mean(name)
            cell = "" if mean is None else form(mean)
            if cell and name == ranking.by and entry.error:
                cell += f" +-{form(entry.error)}"
            shown.append(cell)
        notes = [f"{job.name} {job.result['status']}" for job in entry.jobs if not job.finished]
        notes += [f"same settings as {entry.same_as.jobs[0].name}"] if entry.same_as else []
        tied = sum(other.rank == entry.rank for other in ranking.entries) > 1
        rank = f"{entry.rank}{'=' * tied}" if entry.rank else "-"
        jobs, resolved = ",".join(job.name for job in entry.jobs), _resolved(entry.finished[:1])
        values = [_unquoted(value) for value in entry.settings.values()]
        rows.append([rank, jobs, *values, resolved, *shown, ", ".join(notes)])
    return ["rank", "job", *keys, "resolved to", *titles, "note"], rows


def _as_text(header: list[str], rows: list[list[str]]) -> str:
    table = Table(box=box.ASCII2, show_edge=False, pad_edge=False)
    figures = range(header.index("resolved to") + 1, len(header) - 1)
    for at, title in enumerate(header):
        table.add_column(Text(title), justify="right" if at in figures else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _write_csv(ranking: Ranking, path: Path) -> None:
    def shown_scores(entry: Entry, job: Job) -> dict[str, float]:
        """Return a job's metrics, but in a search only for the current winner.

        A search that was extended may have tested an earlier winner.
        """
        is_hidden = ranking.is_search and entry is not ranking.entries[0]
        return {} if is_hidden else job.result.get("metrics", {})

    titles = [ranking.metric if name == "metric" else name for name in _FIGURES]
    header = ["rank", "job", "status", *ranking.swept, "resolved_to", "same_as", *titles]
    tests = sorted(
        {
            name
            for entry in ranking.entries
            for job in entry.jobs
            for name in job.result.get("metrics", ())
            if name.startswith("test")
        }
    )
    rows = (
        [
            entry.rank if job.finished else None,
            job.name,
            job.result["status"],
            *(_unquoted(job.settings.get(key, "")) for key in ranking.swept),
            _resolved([job] * job.finished),
            entry.same_as.jobs[0].name if entry.same_as else None,
            *map(job.figure, _FIGURES),
            *map(shown_scores(entry, job).get, tests),
            job.result.get("error"),
        ]
        for entry in ranking.entries
        for job in entry.jobs
    )
    write_csv(path, [*header, *tests, "error"], rows)


def _plot(ranking: Ranking, path: Path) -> None:
    entries = ranking.entries[:60]
    plot = Figure(figsize=(10, 1.5 + 0.32 * len(entries)), layout="constrained")
    title = literal(ranking.metric) if ranking.by == "metric" else "samples a second"
    axes = plot.add_subplot(xlabel=f"{title}; green ties for first place, and lines show the noise")
    for row, entry in enumerate(entries):
        colour = "seagreen" if entry.rank == 1 else "darkgrey"
        if (mean := entry.mean(ranking.by)) is None:
            status, place = f" {entry.jobs[0].result['status']}", axes.get_yaxis_transform()
            axes.text(0, row, status, va="center", color="darkred", transform=place)
        # Scores are plotted as points, because bars from zero would all look alike.
        elif ranking.by == "metric":
            axes.plot(values := entry.values("metric"), [row] * len(values), "|", color=colour)
            axes.errorbar(mean, row, xerr=entry.error, fmt="o", color=colour)
        else:
            axes.barh(row, mean, xerr=entry.error, color=colour)
    labels, fonts = legible([_label(entry) for entry in entries], limit=70)
    axes.set_yticks(range(len(entries)), labels, family=fonts, size=9)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    write_plot(path, plot)


def _label(entry: Entry) -> str:
    named = (
        f"{key.removeprefix('loader.')}={without_folders(_unquoted(value))[-30:]}"
        for key, value in entry.settings.items()
    )
    return " ".join(named) or "all jobs"


def _resolved(jobs: list[Job]) -> str:
    if not jobs or "loader" not in jobs[0].result:
        return ""
    loader = jobs[0].resolved()
    parts = ["no workers"]
    if loader["num_workers"]:
        kind = loader["start_method"] or "threads"
        prefetched = f"{loader['prefetch_factor']} prefetched"
        parts = [f"{kind} x {loader['num_workers']}", prefetched]
        if not loader["persistent_workers"]:
            parts.append("restarted")
    if loader["pin_memory"]:
        parts.append("pinned")
    return ", ".join(parts)


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == "'" else value
