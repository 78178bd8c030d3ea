"""Measure the stores, a cache that holds only a part, and slow storage.

    python benchmarks/stores.py table photos
    python benchmarks/stores.py lru   photos
    python benchmarks/stores.py slow  photos

Rates are of normalised float batches of 32 at 224 pixels, with random resized crop and flip.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import runpy
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import stoker
from stoker.images.sources import Files

PLAIN = [
    "data.val_share=0",
    "model=cifar_resnet",
    "loader.batch_size=32",
    "trainer.accelerator=cpu",
]
FOLDER = ["data=image_folder", "augment.color_jitter=0"]


def module(*overrides: str) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return stoker.datamodule(*PLAIN, *overrides)


def epoch(data: Any) -> float:
    """Images a second, over one epoch."""
    started, loader = time.perf_counter(), data.train_dataloader()
    count = sum(len(data.prepare_batch(batch, train=True)["image"]) for batch in loader)
    return count / (time.perf_counter() - started)


def table(folder: Path) -> None:
    pack = runpy.run_path(str(Path(__file__).parents[1] / "scripts/pack.py"))["pack"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = {"Folder": [*FOLDER, f"data.root={folder}"]}
        for form in ("webdataset", "lmdb", "hdf5", "npy"):
            pack(str(folder), f"{scratch}/{form}", form, 224)
            own = ["data=arrays"] if form == "npy" else [f"data={form}", FOLDER[1]]
            rows[form] = [*own, f"data.root={scratch}/{form}"]
        if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
            rows["Folder, DALI"] = [*rows["Folder"], "loader=dali"]
        module(*rows["Folder"], "data.cache=none")  # Imports are not timed.
        cold, warm, uncached = {}, {}, {}
        for name, overrides in rows.items():
            cache = [f"data.cache_dir={scratch}/cache"] * (name != "npy")
            started = time.perf_counter()
            epoch(data := module(*overrides, *cache))
            cold[name] = time.perf_counter() - started
            if data.summary.cache == "none":
                uncached[name] = data
            else:
                warm[name] = data
                uncached |= {name: module(*overrides, "data.cache=none")} if cache else {}
        rates: dict[tuple[str, str], list[float]] = {}
        for kind, modules, rounds in (("warm", warm, 5), ("uncached", uncached, 2)):
            for name, data in [*modules.items()] * rounds:
                rates.setdefault((name, kind), []).append(epoch(data))
        for name in rows:
            shown = [rates.get((name, kind)) for kind in ("warm", "uncached")]
            cells = [f"{statistics.median(values):,.0f}" if values else "" for values in shown]
            print(f"| {name} | {cold[name]:.1f} s | {' | '.join(cells)} |")


class Counted(Files):
    """Files whose reads are counted, and may each be delayed."""

    reads, delay = 0, 0.0

    def read(self, *arguments: Any) -> np.ndarray:
        self.reads += 1
        time.sleep(self.delay)
        return super().read(*arguments)


def counted(data: Any) -> Counted:
    pixels = data.splits["train"].fields["image"].pixels
    pixels.source = Counted([pixels.source.name(row) for row in range(len(pixels.source))])
    return pixels.source


def lru(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        given = [*FOLDER, f"data.root={folder}", f"data.cache_dir={cache}"]
        half = module(*given).summary.cache_bytes / 2e9
        fixed, other = (
            module(*given, f"data.cache_disk_gb={half}"),
            module(*given, "data.cache=none"),
        )
        sources = {
            "A fixed half": (fixed, counted(fixed)),
            "LRU, as large": (other, counted(other)),
        }
        source = sources["LRU, as large"][1]
        source.read = functools.lru_cache(fixed.splits["train"].fields["image"].pixels.cached)(
            source.read
        )
        epoch(other)
        source.reads, rates = 0, {name: [] for name in sources}
        for name, (data, _) in [*sources.items()] * 2:
            rates[name].append(epoch(data))
        for name, (_, source) in sources.items():
            hits = 1 - source.reads / (2 * len(source))
            print(f"| {name} | {hits:.0%} | {statistics.mean(rates[name]):,.0f} |")


def slow(folder: Path) -> None:
    data = module(*FOLDER, f"data.root={folder}", "data.cache=none", "loader.batch_size=8")
    counted(data).delay = 0.02
    for workers in (1, 2, 4, 8, 16):
        data.use(replace(data.loaders.request, num_workers=workers))
        started, count = time.perf_counter(), 0
        for batch in data.train_dataloader():
            count += len(data.prepare_batch(batch, train=True)["image"])
            if time.perf_counter() - started > 4 and count % (8 * workers) == 0:
                break
        print(f"| {workers} | {count / (time.perf_counter() - started):,.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["table", "lru", "slow"])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    arguments = parser.parse_args()
    globals()[arguments.what](arguments.folder)
