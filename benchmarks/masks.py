"""The loader with masks and with two views, against albumentations and against images alone.

python benchmarks/masks.py photos

Each photo gets a made-up mask of its own size. The rows take turns, three times.
"""

import argparse
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import albumentations
import cv2
import numpy as np
import torch
from PIL import Image

import stoker
from stoker import fields
from stoker.images import Augment, CenterCrop, RandomResizedCrop

from pipelines import endless, normalised, read_rgb
from workloads import Batches, rate

BATCH, SIZE, ROUNDS = 32, 224, 3
AUGMENT = Augment(RandomResizedCrop(SIZE, flip=0.5), CenterCrop(SIZE))


class Pairs(torch.utils.data.Dataset):
    def __init__(self, photos: list[Path], masks: list[Path]) -> None:
        self.photos, self.masks = photos, masks
        crop = albumentations.RandomResizedCrop((SIZE, SIZE))
        self.compose = albumentations.Compose([crop, albumentations.HorizontalFlip()])

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, item: int) -> dict[str, np.ndarray]:
        mask = cv2.imread(str(self.masks[item]), cv2.IMREAD_GRAYSCALE)
        return self.compose(image=read_rgb(str(self.photos[item])), mask=mask)


def write_masks(photos: list[Path], folder: Path) -> list[Path]:
    rng, masks = np.random.default_rng(0), [folder / f"{n}.png" for n in range(len(photos))]
    for photo, path in zip(photos, masks, strict=True):
        with Image.open(photo) as image:
            blocks = Image.fromarray(rng.integers(0, 20, (8, 8), np.uint8))
            blocks.resize(image.size, Image.Resampling.NEAREST).save(path, compress_level=1)
    return masks


def theirs(pairs: Pairs, workers: int) -> Batches:
    loader = torch.utils.data.DataLoader(
        pairs, BATCH, True, num_workers=workers, persistent_workers=True
    )
    return endless(loader, lambda batch: (batch["mask"].long(), normalised(batch["image"]))[1])


def ours(cache: Path, **given: Any) -> Batches:
    """A process's first touch of a mapped page is slow, so one epoch is not timed."""
    loader = stoker.DataLoader(
        stoker.Samples(cache_dir=cache, **given), BATCH, True, augment=AUGMENT
    )
    for _ in loader:
        pass
    return endless(loader, lambda batch: batch["index"])


def set_up(photos: list[Path], masks: list[Path], cache: Path) -> str:
    """The seconds with an empty cache and with a warm one, and the most that Python then holds."""
    seconds = []
    for turn in ("cold", "warm", "traced"):
        if turn == "traced":
            tracemalloc.start()
        started = time.perf_counter()
        stoker.Samples(cache_dir=cache, image=fields.Image(photos), mask=fields.Mask(masks))
        seconds.append(time.perf_counter() - started)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"| {len(photos):,} | {seconds[0]:.1f} s | {seconds[1]:.2f} s | {peak / 1e6:.1f} MB |"


def main(folder: Path, scratch: Path) -> None:
    torch.set_num_threads(1)
    photos = sorted(folder.glob("*/*"))
    masks = write_masks(photos, scratch)
    starts = [set_up(photos[::n], masks[::n], scratch / "cache") for n in (10, 1)]
    rows = {f"albumentations, {n} workers": theirs(Pairs(photos, masks), n) for n in (2, 3)}
    given = {
        "Images alone": {"image": fields.Image(photos)},
        "With masks": {"image": fields.Image(photos), "mask": fields.Mask(masks)},
        "Two views": {"image": fields.Image(photos, views=2)},
    }
    rows |= {name: ours(scratch / "cache", **own) for name, own in given.items()}
    rates: dict[str, list[float]] = {name: [] for name in rows}
    for name in [*rows] * ROUNDS:
        time.sleep(1)  # The row before is still filling its queue.
        rates[name].append(rate(rows[name], 2))
    alone = statistics.median(rates["Images alone"])
    for name, own in rates.items():
        median, spread = statistics.median(own), f"({min(own):,.0f} to {max(own):,.0f})"
        print(f"| {name} | {median:,.0f} {spread} | {median / alone:.2f} |")
    print(*starts, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="photos in class folders")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().folder, Path(scratch))
