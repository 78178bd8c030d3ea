"""What `stoker.DataLoader`, `cached` and `SpeedMonitor` do for a Dataset that is someone else's.

python benchmarks/own_project.py photos
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import stoker

BATCH, STEP_S, STEPS = 32, 0.005, 400
AUGMENT = transforms.Compose(
    [
        transforms.RandomCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


class Photos(Dataset):
    def __init__(self, folder: Path, count: int, augment: Any = None) -> None:
        self.files = list(islice(cycle(sorted(folder.glob("*/*"))), count))
        self.resize, self.augment = transforms.Resize(256), augment

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = self.resize(Image.open(self.files[index]).convert("RGB"))
        return self.augment(image) if self.augment else image, index


def seconds_of(loader: Iterable[Any], epochs: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            pass
    return time.perf_counter() - started


def in_turns(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    turns = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, map(list, zip(*turns, strict=True)), strict=True))


def row(title: str, theirs: list[float], ours: list[float]) -> str:
    ratios = [first / second for first, second in zip(theirs, ours, strict=True)]
    times = f"{statistics.median(theirs):.2f} | {statistics.median(ours):.2f}"
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {title} | {times} | {statistics.median(ratios):.2f} {spread} |"


def steady_rows(folder: Path, cache_dir: str, rounds: int) -> list[str]:
    """Each loader's first epoch is not timed, and torch's workers persist."""
    photos = Photos(folder, 2000, AUGMENT)
    loaders: dict[str, Any] = {
        f"{n} workers": DataLoader(photos, BATCH, True, num_workers=n, persistent_workers=n > 0)
        for n in range(5)
    }
    peers = list(loaders)
    started = time.perf_counter()
    cached = stoker.cached(Photos(folder, 2000), AUGMENT, cache_dir=cache_dir)
    print(f"Building the cache took {time.perf_counter() - started:.1f} s.")
    loaders['With `preset="auto"`'] = stoker.DataLoader(photos, BATCH, True, preset="auto")
    loaders["With `cached`"] = stoker.DataLoader(cached, BATCH, True)
    timers = {name: partial(seconds_of, loader) for name, loader in loaders.items()}
    times = {name: own[1:] for name, own in in_turns(timers, rounds + 1).items()}
    best = min(peers, key=lambda name: statistics.median(times[name]))
    print(f"torch is best with {best}.")
    return [row(name, times[best], times[name]) for name in times if name not in peers]


def spawn_row(folder: Path, rounds: int) -> str:
    photos = Photos(folder, 320, AUGMENT)
    torch.multiprocessing.set_start_method("spawn", force=True)
    timers = {
        "torch": lambda: seconds_of(DataLoader(photos, BATCH, True, num_workers=2), 5),
        "ours": lambda: seconds_of(stoker.DataLoader(photos, BATCH, True, num_workers=2), 5),
        "auto": lambda: seconds_of(stoker.DataLoader(photos, BATCH, True, preset="auto"), 5),
    }
    theirs, ours, auto = in_turns(timers, rounds).values()
    title = "Five epochs of 320 photos under spawn, with "
    return f"{row(title + '2 workers', theirs, ours)}\n{row(title + 'the preset', theirs, auto)}"


def spin(seconds: float) -> float:
    started = time.perf_counter()
    while (spent := time.perf_counter() - started) < seconds:
        pass
    return spent


def fit(callbacks: list[Any], step_s: float, wait_s: float) -> tuple[float, float]:
    """The seconds of an epoch, and those that were spent in the planted wait."""
    from lightning.pytorch import LightningModule, Trainer  # Here, or each worker would import it.

    waits: list[float] = []

    def batches() -> Iterable[torch.Tensor]:
        for _ in range(STEPS):
            waits.append(spin(wait_s))
            yield torch.empty(BATCH)

    class Busy(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            spin(step_s)
            return self.weight * 1

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters())

        def on_train_epoch_start(self) -> None:
            self.seconds = -time.perf_counter()

        def on_train_epoch_end(self) -> None:
            self.seconds += time.perf_counter()

    quiet: Any = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(module := Busy(), batches())
    return module.seconds, sum(waits)


def monitor_lines(rounds: int) -> list[str]:
    """Its cost is taken on empty steps, where the host's drift hides it least."""
    timers = {
        "without": lambda: fit([], 0, 0)[0],
        "with": lambda: fit([stoker.SpeedMonitor(quiet=True)], 0, 0)[0],
    }
    without, with_it = in_turns(timers, 10 * rounds).values()
    cost = statistics.median(b - a for a, b in zip(without, with_it, strict=True)) / STEPS
    lines = [f"SpeedMonitor takes {1000 * cost:.3f} ms a step, or {cost / STEP_S:.1%} of 5 ms."]
    step_s = STEP_S - statistics.median(without) / STEPS  # Lightning takes the rest.
    for share in (0, 0.2, 0.6):
        monitor = stoker.SpeedMonitor(quiet=True)
        seconds, waited = fit([monitor], step_s, STEP_S * share / (1 - share))
        shown = monitor.figures()["wait_share"]
        lines.append(f"A planted wait of {waited / seconds:.1%} reads as {shown:.1%}.")
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="photos, as class folders")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # They are of more workers than cores, and of none.
    with tempfile.TemporaryDirectory() as cache:
        rows = [*steady_rows(args.folder, cache, args.rounds), spawn_row(args.folder, args.rounds)]
    print("\n| | torch, s | Stoker, s | Times as fast (range) |\n| --- | --: | --: | --: |")
    print(*rows, "", *monitor_lines(args.rounds), sep="\n")
