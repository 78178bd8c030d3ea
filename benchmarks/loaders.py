"""Compare Stoker's loader with each peer that is installed, and write a table and a chart.

    python benchmarks/loaders.py cifar cifar10/train photos photos

Every row does the same augmentation, ends in normalised float batches, and may use all cores.
Each measurement has a process of its own, and the rows take turns, round after round.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path
from typing import Any

import psutil
import torch

from stoker.core.host import usable_cores

from pipelines import ROWS
from workloads import WARM_UP, Batches, SimulatedDevice, Work, rate, training_step

SECONDS = 1.5


def memory() -> int:
    """Of this process and its workers, with shared pages once."""
    own = psutil.Process()
    sizes = [member.memory_full_info() for member in (own, *own.children(recursive=True))]
    return sum(getattr(size, "pss", size.uss) for size in sizes)


def build(row: str, work: Work, settings: dict[str, Any]) -> dict[str, Any]:
    make = ROWS[row].build(work)
    started = time.perf_counter()
    make()
    return {"build_s": time.perf_counter() - started}


def warm_up(row: str, work: Work, batches: Batches) -> None:
    """A process's first touch of a mapped page is slow, so a cache is read for two epochs."""
    if ROWS[row].group == "Cached":
        for _ in range(2 * len(work.samples()) // work.batch_size):
            next(batches)


def trial(row: str, work: Work, settings: dict[str, Any]) -> dict[str, Any]:
    batches = ROWS[row].make(work, **settings)()
    warm_up(row, work, batches)
    return {"rate": rate(batches, SECONDS)}


def measure(row: str, work: Work, settings: dict[str, Any]) -> dict[str, Any]:
    set_up, before = ROWS[row].make(work, **settings), memory()
    device = SimulatedDevice(work.step_s)
    ideal, undisturbed = rate(repeat([0] * work.batch_size), 0.2, device), device.calls_s[WARM_UP:]

    started = time.perf_counter()
    batches = set_up()
    asked = time.perf_counter()
    first = next(batches)
    figures = {"set_up_s": asked - started, "first_batch_s": time.perf_counter() - asked}
    assert first.shape == (work.batch_size, 3, work.size, work.size), first.shape
    assert first.dtype == torch.float32 and abs(first.mean()) < 1 and 0.7 < first.std() < 2
    first = first.clone()

    warm_up(row, work, batches)
    peak, rates = 0, []
    for _ in range(3):  # The first third is a warm-up.
        rates.append(rate(batches, SECONDS / 2))
        peak = max(peak, memory() - before)
    figures |= {"rate": statistics.harmonic_mean(rates[1:]), "memory": peak}

    device.calls_s.clear()
    figures["simulated"] = rate(batches, SECONDS / 2, device) / ideal
    figures["slowed"] = statistics.mean(device.calls_s[WARM_UP:]) / statistics.mean(undisturbed)
    figures["copy"] = rate(repeat(first), 0.1, torch.empty_like(first).copy_)
    torch.set_num_threads(work.cores)
    return figures | {"training": rate(batches, SECONDS, training_step(work))}


def in_a_process(job: str, row: str, work: Work, settings: dict[str, Any]) -> dict[str, Any]:
    order = json.dumps([job, row, vars(work), settings], default=str)
    ran = subprocess.run(
        [sys.executable, __file__, "--order", order], capture_output=True, text=True, timeout=600
    )
    if not (answer := re.search(r"^answer (.*)", ran.stdout, re.MULTILINE)):
        raise RuntimeError(f"{row} failed to {job}:\n{ran.stderr[-2000:]}")
    print(work.name, job, row, settings or "", answer[1], file=sys.stderr)
    return json.loads(answer[1])


def obey(order: str) -> None:
    job, row, fields, settings = json.loads(order)
    work = Work(**fields | {key: Path(fields[key]) for key in ("folder", "cache")})
    torch.set_num_threads(1)  # Its pool would only spin on the cores that the workers need.
    answer = {"build": build, "trial": trial, "measure": measure}[job](row, work, settings)
    print(f"\nanswer {json.dumps(answer)}", flush=True)
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)  # Some peers never stop their threads.


def can_run(name: str, work: Work) -> bool:
    row = ROWS[name]
    installed = find_spec(row.needs.partition(".")[0]) and find_spec(row.needs)
    forks = "fork" in multiprocessing.get_all_start_methods() or "forked" not in name
    same_again = ("reduced" if work.small else "threads") in name
    suits = not work.small or (row.pads and row.group != "JPEG cache")  # CIFAR needs no such cache.
    suits = suits and (row.jitters or not work.jitter)
    suits = suits and ("AVX2" not in name or torch.backends.cpu.get_cpu_capability() == "AVX512")
    return bool(installed) and forks and suits and not same_again


def compare(work: Work, rounds: int, only: str) -> dict[str, dict[str, Any]]:
    names = [name for name in ROWS if re.search(only, name) and can_run(name, work)]
    works = {
        name: replace(work, cache=work.cache / re.sub(r"\W", "", name).lower()) for name in names
    }
    for path, _ in work.samples():  # Into the OS's cache.
        Path(path).read_bytes()
    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    for turn in (prepare, *[measure_once] * rounds):
        for name in [*results]:
            try:
                turn(name, works[name], results[name])
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"LEFT OUT: {error}", file=sys.stderr)  # One broken peer spoils no other.
                del results[name]
    return results


def prepare(name: str, work: Work, found: dict[str, Any]) -> None:
    """Build the row's cache, and find the best of its settings."""
    row = ROWS[name]
    work.cache.mkdir(parents=True, exist_ok=True)
    found |= in_a_process("build", name, work, {}) if row.build else {}
    found["cache_bytes"] = sum(path.stat().st_size for path in work.cache.rglob("*"))
    found |= {"group": row.group, "settings": best_settings(name, work), "rounds": []}


def best_settings(name: str, work: Work) -> dict[str, Any]:
    """Those that stay close to the best get three trials, as one can be unlucky."""
    tried: list[tuple[dict[str, Any], list[float]]] = [(own, []) for own in ROWS[name].settings]
    while len(tried) > 1 and len(tried[0][1]) < 3:
        for settings, rates in tried:
            rates.append(in_a_process("trial", name, work, settings)["rate"])
        tried.sort(key=lambda pair: -sum(pair[1]))
        tried = [pair for pair in tried if sum(pair[1]) > 0.8 * sum(tried[0][1])]
    return tried[0][0]


def measure_once(name: str, work: Work, found: dict[str, Any]) -> None:
    found["rounds"].append(in_a_process("measure", name, work, found["settings"]))


def main() -> None:
    from tables import write_report

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="+", help="cifar or photos, then a folder of class folders")
    parser.add_argument("--jitter", type=float, default=0.0, help="the colour jitter's strength")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern of the rows to run")
    parser.add_argument("--out", type=Path, default=Path("runs/loaders"))
    args = parser.parse_args()
    names, folders = args.works[::2], [Path(text).resolve() for text in args.works[1::2]]
    if (
        len(names) != len(folders)
        or {*names} - {"cifar", "photos"}
        or not all(map(Path.is_dir, folders))
    ):
        parser.error("give pairs of a work and its folder, as in: cifar cifar10/train")
    results = {}
    for name, folder in zip(names, folders, strict=True):
        with tempfile.TemporaryDirectory() as cache:
            work = Work(name, folder, Path(cache), usable_cores(), args.jitter)
            results[name] = compare(work, args.rounds, args.only)
        write_report(results, args.out)
    print((args.out / "loaders.md").read_text(encoding="utf-8"))


if __name__ == "__main__":
    obey(sys.argv[2]) if sys.argv[1:2] == ["--order"] else main()
