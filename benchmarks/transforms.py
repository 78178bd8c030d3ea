"""Time users' own transforms through each way into Stoker, beside torch's loader and other peers.

    python benchmarks/transforms.py photos cifar10/train
    python benchmarks/transforms.py photos cifar10/train --untuned 32 224 512

Each measurement has a forked process of its own, and the loaders take turns, round after round.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import repeat
from pathlib import Path
from typing import Any

import albumentations
import cv2
import numpy as np
import psutil
import torch
from torchvision import datasets
from users_transforms import Pipeline, tuned, untuned

import stoker
from stoker.core.host import usable_cores

import pipelines as peers
from workloads import MEAN, STD, Batches, Work, rate

WAYS_IN = ("changed import", "compile", "cached", "cached, torch's loader", "augment")
SECONDS = 1.5


class Arrays(torch.utils.data.Dataset):
    """The Dataset that a user of albumentations writes."""

    def __init__(self, source: Any, transform: Any = None) -> None:
        self.source, self.transform = source, transform

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, item: int) -> tuple[Any, int]:
        image, label = self.source[item]
        return self.transform(image=image)["image"] if self.transform else image, label


@cache
def pixels_in_ram(work: Work, size: tuple[int, int] | None) -> list[tuple[np.ndarray, int]]:
    files = peers.Files(work, work.store_size)
    samples = map(files.__getitem__, range(len(files)))
    return [(cv2.resize(image, size) if size else image, label) for image, label in samples]


def dataset_of(pipeline: Pipeline, work: Work, transform: Any) -> Any:
    if isinstance(pipeline.transform, albumentations.Compose):
        return Arrays(pixels_in_ram(work, None) if work.small else peers.Files(work), transform)
    if not work.small:
        return datasets.ImageFolder(work.folder, transform)
    # This is torchvision's own class, filled from class folders in place of its archive.
    cifar, (images, labels) = (
        object.__new__(datasets.CIFAR10),
        zip(*pixels_in_ram(work, None), strict=True),
    )
    cifar.data = np.stack(images).transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1)
    cifar.targets, cifar.transform, cifar.target_transform = [*labels], transform, None
    return cifar


def under_torch(dataset: Any, work: Work, workers: int, finish: Any = lambda x: x) -> Batches:
    loader = torch.utils.data.DataLoader(
        dataset, work.batch_size, True, num_workers=workers, persistent_workers=workers > 0
    )
    return peers.endless(loader, lambda batch: finish(batch[0]))


def way_in(way: str, pipeline: Pipeline, work: Work, store_size: int) -> Batches:
    """Return the batches of one of `WAYS_IN`, at Stoker's default settings."""
    transform, options = pipeline.transform, {}
    dataset = dataset_of(pipeline, work, transform)
    if way == "compile":
        return under_torch(dataset_of(pipeline, work, stoker.compile(transform)), work, work.cores)
    if way == "augment":
        files, size = [path for path, _ in work.samples()], round(store_size * 7 / 8)
        image = stoker.fields.Image(files, size, store_size=store_size)
        dataset, options = stoker.Samples(image=image, cache_dir=work.cache), {"augment": transform}
    elif way.startswith("cached"):
        own = [Arrays(dataset.source), transform] if isinstance(dataset, Arrays) else [dataset]
        dataset = stoker.cached(*own, key="v1", store_size=store_size, cache_dir=work.cache)
    elif isinstance(dataset, Arrays):
        options = {"preset": "auto"}
    if way.endswith("torch's loader"):
        return under_torch(dataset, work, work.cores)
    loader = stoker.DataLoader(dataset, work.batch_size, True, **options)
    # A process's first touch of a mapped page is slow, so one epoch of a cache is not timed.
    for _ in loader if way != "changed import" else ():
        pass
    return peers.endless(loader, lambda batch: batch["image" if way == "augment" else 0])


def under_dali(pipeline: Pipeline, work: Work, threads: int) -> Batches:
    from nvidia.dali import fn, pipeline_def

    stored = pixels_in_ram(work, pipeline.stored)
    source = ([stored[n][0] for n in rows] for rows in peers.shuffled_batches(len(stored), work))

    @pipeline_def(enable_conditionals=True)
    def graph() -> Any:
        images = pipeline.in_dali(fn, fn.external_source(source, layout="HWC", no_copy=True))
        scaled = {"mean": [255 * v for v in MEAN], "std": [255 * v for v in STD]}
        return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **scaled)

    built = graph(batch_size=work.batch_size, num_threads=threads, device_id=None)
    return (torch.from_dlpack(built.run()[0].as_tensor()) for _ in repeat(None))


def rivals(name: str, pipeline: Pipeline, work: Work) -> dict[str, list[Callable[[], Batches]]]:
    """Return each peer that can express a pipeline, at each setting that may be its best."""
    counts, found = (work.cores, work.cores + 1), {}
    if pipeline.in_albumentations:
        steps = albumentations.Compose(pipeline.in_albumentations)
        own = Arrays(pixels_in_ram(work, pipeline.stored), steps)
        found["albumentations"] = [
            partial(under_torch, own, work, n, peers.normalised) for n in counts
        ]
    if pipeline.in_dali and find_spec("nvidia") and find_spec("nvidia.dali"):
        pixels_in_ram(work, pipeline.stored)
        found["DALI"] = [partial(under_dali, pipeline, work, n) for n in counts]
    # These two have neither rotation nor hue in their loaders of cached pixels.
    for peer in ("FFCV", "TurboLoader, raw cache") if name == "RandomResizedCrop, flip" else ():
        if find_spec((row := peers.ROWS[peer]).needs):
            in_a_process(lambda row=row: bool(row.build(work)()))
            found[peer] = [lambda row=row, s=s: row.make(work, **s)() for s in row.settings]
    return found


def in_a_process(job: Callable[[], Any]) -> Any:
    ours, theirs = multiprocessing.Pipe()

    def run() -> None:
        theirs.send(job())
        for child in psutil.Process().children(recursive=True):
            child.kill()
        # Some peers never stop their threads.
        os._exit(0)

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    theirs.close()
    process.join()
    return ours.recv()


def measured(make: Callable[[], Batches]) -> float:
    def job() -> float:
        batches = make()
        assert next(batches).dtype == torch.float32
        return rate(batches, SECONDS)

    return in_a_process(job)


def compare(name: str, pipeline: Pipeline, work: Work, store_size: int, args: Any) -> str:
    theirs = dataset_of(pipeline, work, pipeline.transform)
    options = {"torch": [partial(under_torch, theirs, work, work.cores + n) for n in (0, 1)]}
    options |= {way: [partial(way_in, way, pipeline, work, store_size)] for way in args.ways}
    options |= rivals(name, pipeline, work)
    best = {key: max(own, key=measured) if own[1:] else own[0] for key, own in options.items()}
    rounds = [{key: measured(make) for key, make in best.items()} for _ in range(args.rounds)]
    rates = {key: statistics.median(each[key] for each in rounds) for key in best}
    print(name, {key: round(value) for key, value in rates.items()}, file=sys.stderr)
    cells = [f"{rates['torch']:,.0f}", *(f"{rates[way] / rates['torch']:.1f}" for way in args.ways)]
    ours = rates.get("changed import" if pipeline.is_cifar else "cached")
    peer = max(rates.keys() - {"torch", *WAYS_IN}, key=rates.__getitem__, default=None)
    cells.append(f"{ours / rates[peer]:.1f} ({peer})" if peer and ours else "")
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="photos, as class folders")
    parser.add_argument("cifar", type=Path, help="CIFAR-10, as class folders")
    parser.add_argument("--untuned", type=int, nargs="+", metavar="SIZE", default=[])
    parser.add_argument("--ways", nargs="+", choices=WAYS_IN, default=WAYS_IN)
    parser.add_argument("--only", default="", help="a pattern of the pipelines to run")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    # torch's own pool would only spin on the cores that the workers need.
    torch.set_num_threads(1)
    print(f"| Pipeline | torch, images/s | {' | '.join(args.ways)} | Against the best peer |")
    print("| --- |" + " --: |" * (len(args.ways) + 2), flush=True)
    with tempfile.TemporaryDirectory() as cache_dir:
        photos = Work("photos", args.photos.resolve(), Path(cache_dir), usable_cores(), batch=64)
        cifar = replace(photos, name="cifar", folder=args.cifar.resolve(), batch=256)
        for size in args.untuned or [224]:
            for name, pipeline in (untuned(size) if args.untuned else tuned()).items():
                work = cifar if pipeline.is_cifar or size == 32 else photos
                if re.search(args.only, name):
                    print(compare(name, pipeline, work, size * 8 // 7, args), flush=True)


if __name__ == "__main__":
    main()
