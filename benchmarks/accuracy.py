"""What an answer costs: CPU time to accuracy, finding wrong labels, a prediction and a report.

python benchmarks/accuracy.py cifar cifar10
python benchmarks/accuracy.py probe ants_bees
python benchmarks/accuracy.py suspects cifar10
python benchmarks/accuracy.py serving ants_bees
python benchmarks/accuracy.py reports
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

TRAIN_PY = Path(__file__).resolve().parents[1] / "train.py"
DINO = ["model=huggingface", "model.name=facebook/dinov2-small"]


def train(*overrides: str) -> tuple[Path, float]:
    """A whole command's folder, and its CPU seconds on all cores. Windows does not count those."""
    folder, before = Path(tempfile.mkdtemp(dir=".")), os.times()
    command = [sys.executable, TRAIN_PY, *overrides, f"run_dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder, sum(os.times()[2:4]) - sum(before[2:4])


def metrics(folder: Path) -> dict[str, float]:
    return json.loads((folder / "result.json").read_bytes())["metrics"]


def row(title: str, scores: list[float], seconds: list[float], default: float) -> None:
    each = f" ({', '.join(f'{100 * score:.1f}' for score in scores)})" if scores[1:] else ""
    mean = statistics.mean(seconds)
    cells = title, f"{statistics.mean(scores):.1%}{each}", f"{mean:.0f} s", f"{mean / default:.2f}"
    print(f"| {' | '.join(cells)} |", flush=True)


def cifar(root: Path, seeds: int, *overrides: str) -> None:
    """The default run stands between the quick ones, as the host's speed may drift."""
    data = f"data.root={root}", *overrides
    train(*data, "experiment=smoke")  # Fills the cache.
    quick = [train(*data, "experiment=cifar_quick")]
    folder, default = train(*data)
    row("The default run", [metrics(folder)["test_accuracy"]], [default], default)
    quick += [train(*data, "experiment=cifar_quick", f"seed={seed}") for seed in range(1, seeds)]
    folders, seconds = map(list, zip(*quick, strict=True))
    row("`cifar_quick`", [metrics(own)["test_accuracy"] for own in folders], seconds, default)
    plain = [train("task=eval", f"checkpoint={own}", "tta=null")[0] for own in folders]
    row("With no mirror", [metrics(own)["test_accuracy"] for own in plain], seconds, default)


def probe(root: Path, seeds: int, *overrides: str) -> None:
    """The images are cached beforehand, and the features are not until a probe's first run."""
    data = ["data=image_folder", f"data.root={root}", "data.cache_dir=cache", *overrides]
    train(*data, "experiment=smoke")
    folder, default = train(*data)
    row("The default run", [metrics(folder)["val_accuracy"]], [default], default)
    for name, model in {"ResNet-18": [], "DINOv2-small": DINO}.items():
        runs = [train(*data, *model, "finetune=probe", f"seed={seed}") for seed in range(seeds)]
        scores, seconds = [metrics(own)["val_accuracy"] for own, _ in runs], [s for _, s in runs]
        row(f"A probe of {name}", scores[:1], seconds[:1], default)
        if seeds > 1:
            row("Its later seeds", scores[1:], seconds[1:], default)


def suspects(root: Path, seeds: int) -> None:
    """Gives 5% of the training images another class, and looks for them with three folds."""
    paths, rng = sorted(root.glob("train/*/*")), np.random.default_rng(0)
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    changed = rng.choice(len(paths), len(paths) // 20, replace=False)
    labels[changed] = (labels[changed] + rng.integers(1, len(classes), len(changed))) % len(classes)
    with open(
        listed := Path(tempfile.mkdtemp(dir="."), "train.csv"), "w", encoding="utf-8"
    ) as file:
        rows = [("path", "label"), *zip(paths, classes[labels], strict=True)]
        csv.writer(file, lineterminator="\n").writerows(rows)
    data = ["data=image_list", f"data.root={listed}", "data.image_size=32", "augment=cifar"]
    run = ["experiment=cifar_quick", "trainer.max_epochs=1"]
    folder, _ = train("-m", *data, *run, "data.folds=3", "data.fold=0,1,2")
    with open(folder / "suspects.csv", encoding="utf-8-sig", newline="") as file:
        found = np.isin([int(own["row"]) for own in csv.DictReader(file)], changed)
    for count in (100, 500, len(changed)):
        print(f"| The first {count:,} | {found[:count].mean():.1%} |")


def serving(root: Path, seeds: int) -> None:
    """One call on one photo, in turns with decoding it and running the network."""
    import torch

    import stoker
    from stoker.images.decode import decode

    folder, _ = train("data=image_folder", f"data.root={root}", "experiment=smoke")
    predictor, image = stoker.load(folder), torch.zeros(1, 3, 224, 224)
    image = image.contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def bare(path: Path) -> Any:
        return decode(str(path), 256, 120), predictor.network(image)

    times: dict[Any, list[float]] = {bare: [], predictor: []}
    for path in sorted(root.glob("*/*/*"))[:200]:
        for call, own in times.items():
            started = time.perf_counter()
            call(path)
            own.append(1000 * (time.perf_counter() - started))
    least, whole = map(statistics.median, times.values())
    print(f"{whole:.1f} ms a call, against {least:.1f} ms: {whole / least:.2f} times")


def reports(root: Path, seeds: int) -> None:
    """All the tables, plots and the page of a run, against the rest of it. The data is made up."""
    import stoker
    from stoker.runs.reports import RunReports

    rng = np.random.default_rng(0)
    for count, classes in ((1_000_000, 10), (42_000, 21_000)):
        x, y = rng.random((3, count, 8), np.float32), np.arange(count) % classes
        splits = zip(("train", "val", "test"), x, strict=True)
        arrays = {f"{k}_{split}": v for split, own in splits for k, v in (("x", own), ("y", y))}
        np.savez(f"{count}.npz", **arrays)
        data = "data=arrays", f"data.root={count}.npz", "loader.batch_size=1024"
        marks = [time.perf_counter()]

        def write(*given: Any, plain: Any = RunReports.write, marks: Any = marks) -> None:
            marks.append(time.perf_counter())
            plain(*given)
            marks.append(time.perf_counter())

        with mock.patch.object(RunReports, "write", write):
            stoker.run(*data, "trainer.max_epochs=1", f"run_dir={count}")
        rest, own = np.diff(marks)
        size = Path(f"{count}/report.html").stat().st_size / 1000
        print(f"| {count:,} | {classes:,} | {size:.0f} kB | {own:.1f} s | {rest:.0f} s |")


if __name__ == "__main__":
    parts: dict[str, Any] = {
        part.__name__: part for part in (cifar, probe, suspects, serving, reports)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=parts)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    parser.add_argument("overrides", nargs="*", help="for every run of cifar or probe")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    place = arguments.folder.resolve()
    with tempfile.TemporaryDirectory() as runs, chdir(runs):
        parts[arguments.what](place, arguments.seeds, *arguments.overrides)
