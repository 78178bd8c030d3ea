"""The start of a loader on a large folder, with a cold and a warm cache, beside another checkout's.

    python benchmarks/start.py scratch --against ../stoker-2275635

It generates 550,000 different images of 8 pixels in `scratch`, which take about 2 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

CLASSES = 1000


def generate(folder: Path, count: int) -> Path:
    for label in range(CLASSES):
        if not (inside := folder / f"n{label:08d}").exists():
            inside.mkdir(parents=True)
            shape = count // CLASSES, 8, 8, 3
            for number, pixels in enumerate(np.random.default_rng(label).integers(0, 256, shape)):
                Image.fromarray(pixels.astype(np.uint8)).save(inside / f"{label}_{number}.jpg")
    return folder


def start_once(folder: Path, cache: str) -> None:
    """From the call to the first batch, without imports."""
    from stoker import image_loader

    before, started = psutil.Process().memory_full_info().uss, time.perf_counter()
    with image_loader(folder, image_size=8, augment="cifar", cache_dir=cache) as loader:
        next(iter(loader))
        seconds = time.perf_counter() - started
        print(json.dumps([seconds, psutil.Process().memory_full_info().uss - before]))


def compare(folder: Path, checkouts: list[Path], rounds: int) -> list[list[list[float]]]:
    """For each checkout, the seconds and bytes of each start. They take turns."""
    starts: list[list[list[float]]] = [[] for _ in checkouts]
    with tempfile.TemporaryDirectory() as caches:
        for _ in range(1 + rounds):
            for number, checkout in enumerate(checkouts):
                command = [sys.executable, __file__, folder, "--once", f"{caches}/{number}"]
                environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
                printed = subprocess.check_output(command, env=environment)
                starts[number].append(json.loads(printed.splitlines()[-1]))
    return starts


def main(scratch: Path, against: list[Path], counts: list[int], rounds: int) -> None:
    checkouts = [Path(__file__).resolve().parents[1], *against]
    print("| Images | Checkout | Cold | Warm (range) | Private memory |")
    for count in counts:
        measured = compare(generate(scratch / str(count), count), checkouts, rounds)
        for checkout, (cold, *warm) in zip(checkouts, measured, strict=True):
            seconds, memory = zip(*warm, strict=True)
            print(
                f"| {count:,} | {checkout.name} | {cold[0]:.1f} s | {median(seconds):.2f} s "
                f"({min(seconds):.2f} to {max(seconds):.2f}) | {median(memory) / 1e6:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=lambda text: Path(text).resolve())
    parser.add_argument("--against", type=Path, nargs="*", default=[])
    parser.add_argument("--counts", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--once", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.once:
        start_once(given.scratch, given.once)
    else:
        main(given.scratch, given.against, given.counts, given.rounds)
