"""A sweep's answer: a table in the console, `sweep.csv` and `sweep.png`."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stoker.console import as_command, log, say, size
from stoker.reports.files import Reports, write_plot, write_reports
from stoker.reports.fonts import legible, literal
from stoker.reports.ranking import Entry, Job, Ranking
from stoker.reports.tables import write_csv

_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "samples_per_s": ("samples/s", "{:,.0f}".format),
    "wait_share": ("wait", "{:.1%}".format),
    "first_batch_s": ("first batch", "{:.2f} s".format),
    "peak_memory_bytes": ("memory", size),
    "metric": ("", "{:.4f}".format),
}


def report_sweep(jobs: list[Job], folder: Path) -> None:
    """Show the ranked table and the winner, and write `sweep.csv` and `sweep.png`."""
    ranking = Ranking(jobs)
    log.info(f"\n{_table(ranking)}")
    for job in jobs:
        if not job.finished:
            cause = job.result.get("error", "").partition("\n")[0]
            say(job.result["status"], f"job {job.name}: {cause}")
    if ranking.winners():
        _say_answer(ranking)
    files: Reports = {
        "sweep.csv": partial(_write_csv, ranking),
        "sweep.png": partial(_plot, ranking),
    }
    write_reports(folder, files)
    if (folder / "sweep.csv").exists():
        say("saved", str(folder / "sweep.csv"))


def _say_answer(ranking: Ranking) -> None:
    ranked, first = [entry for entry in ranking.entries if entry.rank], ranking.winners()
    say("ranked", f"by {ranking.metric if ranking.by == 'metric' else 'speed'}")
    if not ranking.keys:
        return
    chosen = as_command(f"{k}={_unquoted(v)}" for k, v in ranking.simplest().settings.items())
    if len(first) > 1:
        which = f"all {len(first)}" if len(first) > 2 else "both"
        which = which if len(first) == len(ranked) else f"the best {len(first)}"
        say("tie", f"{which} are within noise of each other")
        say("keep", f"{chosen} (the {'simplest' if ranking.only_loader else 'first'} of them)")
    elif len(ranked) > 1 and not any(entry.error for entry in ranked):
        say("leader", f"{chosen} (its lead may be noise: add seed=0,1,2 to tell)")
    else:
        say("winner", chosen)


def _table(ranking: Ranking) -> str:
    figures = {n: f for n, f in _FIGURES.items() if any(e.values(n) for e in ranking.entries)}
    titles = [title or ranking.metric for title, _ in figures.values()]
    table = Table(box=box.ASCII2, show_edge=False, pad_edge=False)
    keys = [key.removeprefix("loader.") for key in ranking.keys]
    for title in ("rank", "job", *keys, "resolved to", *titles, "note"):
        table.add_column(Text(title), justify="right" if title in titles else "left")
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
        notes += [job.note for job in entry.jobs if job.note]
        tied = sum(other.rank == entry.rank for other in ranking.entries) > 1
        rank = f"{entry.rank}{'=' * tied}" if entry.rank else "-"
        jobs, resolved = ",".join(job.name for job in entry.jobs), _resolved(entry.finished[:1])
        values = [_unquoted(value) for value in entry.settings.values()]
        table.add_row(*map(Text, (rank, jobs, *values, resolved, *shown, ", ".join(notes))))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _write_csv(ranking: Ranking, path: Path) -> None:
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
            *map(job.result.get("metrics", {}).get, tests),
            job.result.get("error"),
            job.note,
        ]
        for entry in ranking.entries
        for job in entry.jobs
    )
    write_csv(path, [*header, *tests, "error", "note"], rows)


def _plot(ranking: Ranking, path: Path) -> None:
    entries = ranking.entries[:60]
    figure = Figure(figsize=(10, 1.5 + 0.32 * len(entries)), layout="constrained")
    title = literal(ranking.metric) if ranking.by == "metric" else "samples a second"
    axes = figure.add_subplot(
        xlabel=f"{title}; green ties for first place, and lines show the noise"
    )
    for row, entry in enumerate(entries):
        if (mean := entry.mean(ranking.by)) is None:
            axes.text(0, row, f" {entry.jobs[0].result['status']}", va="center", color="darkred")
        else:
            axes.barh(
                row, mean, xerr=entry.error, color="seagreen" if entry.rank == 1 else "silver"
            )
    labels, fonts = legible([_label(entry) for entry in entries], limit=70)
    axes.set_yticks(range(len(entries)), labels, family=fonts, size=9)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    write_plot(path, figure)


def _label(entry: Entry) -> str:
    named = (
        f"{key.removeprefix('loader.')}={_unquoted(v)[-30:]}" for key, v in entry.settings.items()
    )
    return " ".join(named) or "all seeds"


def _resolved(jobs: list[Job]) -> str:
    if not jobs or "loader" not in jobs[0].result:
        return ""
    loader = jobs[0].resolved()
    parts = ["no workers"]
    if loader["num_workers"]:
        kind = loader["start_method"] or "threads"
        parts = [f"{kind} x {loader['num_workers']}", f"{loader['prefetch_factor']} ahead"]
        if not loader["persistent_workers"]:
            parts.append("restarted")
    if loader["pin_memory"]:
        parts.append("pinned")
    return ", ".join(parts)


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] == "'" else value
