"""Compare Stoker's loader with `ImageFolder`, torchvision transforms and a `DataLoader`.

    python benchmarks/loaders.py cifar  cifar10/train
    python benchmarks/loaders.py photos photos
    python benchmarks/loaders.py photos photos --jitter 0.4

Every row does the same augmentation, ends in normalised float batches, and may use all cores.
Each measurement has a process of its own, and the rows take turns, round after round.
"""

import argparse
import json
import multiprocessing
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

WORK = {"cifar": (32, 128), "photos": (224, 32)}  # Image size and batch size.
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
STOCK = {
    "stock, forked, persistent": ("fork", True),
    "stock, spawned, persistent": ("spawn", True),
    "stock, spawned each epoch": ("spawn", False),
}
COLD = "Stoker, empty cache"
STOKER = {
    COLD: [],
    "Stoker": [],
    "Stoker, spawned workers": ["loader.engine=processes"],
    "Stoker, no cache": ["data.cache=none"],
}

Epoch = Callable[[], Iterable[Any]]


def stock(args: argparse.Namespace) -> Callable[[], Epoch]:
    """Do the imports, and return what sets the loader up."""
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    from stoker.loading.host import usable_cores

    size, batch_size = WORK[args.work]
    start_method, persistent = STOCK[args.row]
    small = args.work == "cifar"
    steps = [
        transforms.RandomCrop(size, padding=4) if small else transforms.RandomResizedCrop(size),
        transforms.RandomHorizontalFlip(),
        *([transforms.ColorJitter(*[args.jitter] * 3)] if args.jitter else []),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]

    def set_up() -> Epoch:
        loader = DataLoader(
            datasets.ImageFolder(args.folder, transforms.Compose(steps)),
            batch_size,
            shuffle=True,
            num_workers=usable_cores(),
            persistent_workers=persistent,
            multiprocessing_context=start_method,
        )
        return lambda: (images for images, _ in loader)

    return set_up


def ours(args: argparse.Namespace) -> Callable[[], Epoch]:
    from stoker.config.check import check_config
    from stoker.config.compose import compose
    from stoker.tasks.parts import make_datamodule

    size, batch_size = WORK[args.work]
    overrides = ["data=image_folder", f"data.train={args.folder}", "data.val_share=0"]
    overrides += [f"data.image_size={size}", f"data.cache_dir={args.cache}"]
    overrides += ["loader=windows_safe", f"loader.batch_size={batch_size}", *STOKER[args.row]]
    overrides += [f"augment={'cifar' if args.work == 'cifar' else 'imagenet'}"]
    overrides += [f"augment.color_jitter={args.jitter}", "trainer.accelerator=cpu"]
    cfg = compose(overrides)
    check_config(cfg)
    import timm  # noqa: F401  The default model's mean and deviation come from it.

    def set_up() -> Epoch:
        data = make_datamodule(cfg)
        loader = data.train_dataloader()
        return lambda: (data.prepare_batch(batch, train=True)["image"] for batch in loader)

    return set_up


def measure(args: argparse.Namespace) -> dict[str, float]:
    set_up = (stock if args.row in STOCK else ours)(args)
    started = time.perf_counter()
    epoch = set_up()
    asked = time.perf_counter()
    batches = iter(epoch())
    first = next(batches)
    figures = {"set_up": asked - started, "first_batch": time.perf_counter() - asked}
    size, batch_size = WORK[args.work]
    assert first.shape == (batch_size, 3, size, size) and first.is_floating_point()
    for _ in batches:
        pass
    figures["first_epoch"] = time.perf_counter() - started

    images, started = 0, time.perf_counter()
    while time.perf_counter() - started < 3:  # Whole epochs, for three seconds or more.
        images += sum(len(batch) for batch in epoch())
    return figures | {"rate": images / (time.perf_counter() - started)}


def compare(args: argparse.Namespace) -> None:
    methods = multiprocessing.get_all_start_methods()
    rows = [*(row for row, (method, _) in STOCK.items() if method in methods), *STOKER]
    results: dict[str, list[dict[str, float]]] = {row: [] for row in rows}
    for number in range(1, args.rounds + 1):
        with tempfile.TemporaryDirectory() as cache:  # The cold row fills it for those after it.
            for row in rows:
                command = [sys.executable, *sys.argv, "--row", row, "--cache", cache]
                output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
                results[row].append(json.loads(output.splitlines()[-1]))
                print(f"round {number}: {row}", file=sys.stderr)
    report(args, results)


def report(args: argparse.Namespace, results: dict[str, list[dict[str, float]]]) -> None:
    from stoker.loading.host import usable_cores

    def median(row: str, figure: str) -> float:
        return statistics.median(result[figure] for result in results[row])

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "pillow"))
    print(f"{args.work}, jitter {args.jitter}, medians of {args.rounds} rounds")
    print(f"{platform.system()} {platform.machine()}, {usable_cores()} cores, {versions}\n")
    print("| Loader | Images/s (range) | Ratio | Set-up | First batch | Set-up and first epoch |")
    print("| --- | --: | --: | --: | --: | --: |")
    baseline = median(next(iter(results)), "rate")
    for row, measured in results.items():
        rates, rate = [result["rate"] for result in measured], median(row, "rate")
        print(
            f"| {row} | {rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) "
            f"| {rate / baseline:.1f} | {median(row, 'set_up'):.2f} s "
            f"| {median(row, 'first_batch'):.3f} s | {median(row, 'first_epoch'):.1f} s |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=WORK)
    parser.add_argument("folder", help="a folder of class folders")
    parser.add_argument("--jitter", type=float, default=0.0, help="the colour jitter's strength")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--row", help=argparse.SUPPRESS)
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.row:
        print(json.dumps(measure(arguments)))
    else:
        compare(arguments)
