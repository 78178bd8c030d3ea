"""The table and the chart of `loaders.py`."""

import json
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from stoker.core.host import usable_cores

Rows = dict[str, dict[str, Any]]
PACKAGES = "torch torchvision albumentations ffcv turboloader nvidia-dali-cuda130 spdl torchdata"
PACKAGES += " litdata"
TITLES = {
    "cifar": "CIFAR: pad-crop and flip",
    "photos": "Photos: random resized crop to 224, and flip",
}
DEFAULTS = ("Stoker", "Stoker, JPEG cache", "Stoker, no cache")
HEADER = (
    "| Loader | Images/s (range) | Ratio | Of a copy | Set-up, s | First batch, ms | Memory, MB "
    "| Training | Simulated | Calls |\n| --- |" + " --: |" * 9
)


def write_report(results: dict[str, Rows], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = [_machine()]
    for work, rows in results.items():
        copy = median(each["copy"] for row in rows.values() for each in row["rounds"])
        lines += ["", f"### {TITLES[work]}", "", f"One core copies {copy:,.0f} images a second."]
        for title, group in _groups(rows).items():
            lines += ["", f"{title}:", "", HEADER, *_lines(group, copy)]
        built = {name: row for name, row in rows.items() if "build_s" in row}
        lines += ["", "| Cache | Building it, s | Size, MB |", "| --- | --: | --: |"]
        lines += [
            f"| {n} | {r['build_s']:.1f} | {r['cache_bytes'] / 1e6:,.0f} |"
            for n, r in built.items()
        ]
        chosen = (f"{name} {row['settings']}" for name, row in rows.items() if row["settings"])
        lines += ["", f"Chosen settings: {'; '.join(chosen)}"]
    (folder / "loaders.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "loaders.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    _chart(results, folder / "loaders.png")


def _figure(row: dict[str, Any], name: str) -> float:
    return median(each[name] for each in row["rounds"])


def _spread(row: dict[str, Any]) -> tuple[float, float]:
    rates = [each["rate"] for each in row["rounds"]]
    return min(rates), max(rates)


def _groups(rows: Rows) -> dict[str, Rows]:
    ranked = sorted(rows.items(), key=lambda item: -_figure(item[1], "rate"))
    groups = {
        title: {name: row for name, row in ranked if row["group"] == title}
        for title in ("Cached", "JPEG cache", "Uncached")
    }
    return {title: group for title, group in groups.items() if group}


def _lines(rows: Rows, copy: float) -> list[str]:
    """The ratio is how many times as fast Stoker's default is."""
    defaults = [rows[name] for name in DEFAULTS if name in rows]
    ours = next(iter([*defaults, *rows.values()]))
    lines = []
    for name, row in rows.items():
        rate, (low, high) = _figure(row, "rate"), _spread(row)
        cells = [name, f"{rate:,.0f} ({low:,.0f} to {high:,.0f})"]
        cells += [f"{_figure(ours, 'rate') / rate:.2f}", f"{copy / rate:,.1f}"]
        cells += [f"{_figure(row, 'set_up_s'):.2f}", f"{1000 * _figure(row, 'first_batch_s'):,.0f}"]
        cells += [f"{_figure(row, 'memory') / 1e6:,.0f}", f"{_figure(row, 'training'):,.0f}"]
        cells += [f"{_figure(row, 'simulated'):.0%}", f"{_figure(row, 'slowed'):.1f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _chart(results: dict[str, Rows], path: Path) -> None:
    figure = Figure(figsize=(6 * len(results), 6), layout="constrained")
    panels = figure.subplots(2, len(results), squeeze=False, height_ratios=(5, 8))
    for column, (work, rows) in zip(panels.T, results.items(), strict=True):
        groups = {title: own for title, own in _groups(rows).items() if title != "JPEG cache"}
        for axes, (title, group) in zip(column, groups.items(), strict=False):
            shown = {n: r for n, r in group.items() if n in DEFAULTS or "Stoker" not in n}
            rates = [_figure(row, "rate") for row in shown.values()]
            axes.barh(
                [*shown], rates, color=["#d9480f" if "Stoker" in n else "#9aa5b1" for n in shown]
            )
            for at, (row, rate) in enumerate(zip(shown.values(), rates, strict=True)):
                axes.plot(_spread(row), [at, at], color="black", linewidth=1)
                axes.text(_spread(row)[1], at, f"  {rate:,.0f}", va="center", size=9)
            axes.set(title=f"{TITLES[work].partition(':')[0]}, {title.lower()}", xticks=[])
            axes.margins(x=0.2)
            axes.invert_yaxis()
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"Normalised images a second: median and range\n{_machine()}", size=7, wrap=True
    )
    figure.savefig(path, dpi=90)


def _machine() -> str:
    cpu, versions = platform.processor(), []
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("ascii"))[0]
    for name in PACKAGES.split():
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return f"{usable_cores()} cores of {cpu}, {platform.system()}; {', '.join(versions)}"
