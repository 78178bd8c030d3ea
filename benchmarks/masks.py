"""Compare the loader for masks, boxes and two views with albumentations under torch's loader.

python benchmarks/masks.py photos

Each photo gets a generated mask of its own size, and generated boxes. Both loaders are given the
same albumentations transforms, and produce normalised images with their targets. The rows take
turns, and torch's loader is timed at the best of its worker counts.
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
from stoker.core.host import usable_cores
from stoker.images import Augment, CenterCrop, RandomResizedCrop

from pipelines import endless, normalised, read_rgb
from workloads import Batches, rate

BATCH, SIZE, BOXES = 32, 224, 8
AUGMENT = Augment(RandomResizedCrop(SIZE, flip=0.5), CenterCrop(SIZE))


def crop_and_flip() -> list[Any]:
    return [albumentations.RandomResizedCrop((SIZE, SIZE)), albumentations.HorizontalFlip()]


def with_rotation() -> list[Any]:
    """Return the crop and the flip, followed by a rotation with scale jitter."""
    return [*crop_and_flip(), albumentations.Affine(scale=(0.75, 1.25), rotate=(-15, 15), p=1)]


class WithMasks(torch.utils.data.Dataset):
    def __init__(self, photos: list[Path], masks: list[Path], steps: list[Any]) -> None:
        self.photos, self.masks, self.compose = photos, masks, albumentations.Compose(steps)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, item: int) -> tuple[np.ndarray, np.ndarray]:
        mask = cv2.imread(str(self.masks[item]), cv2.IMREAD_GRAYSCALE)
        made = self.compose(image=read_rgb(str(self.photos[item])), mask=mask)
        return made["image"], made["mask"]

    @staticmethod
    def collate(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.utils.data.default_collate(samples)


class WithBoxes(torch.utils.data.Dataset):
    def __init__(self, photos: list[Path], boxes: list[np.ndarray], steps: list[Any]) -> None:
        self.photos, self.boxes = photos, boxes
        options = albumentations.BboxParams("pascal_voc", ["labels"], min_visibility=0.25)
        self.compose = albumentations.Compose(steps, options)

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, item: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        image = read_rgb(str(self.photos[item]))
        made = self.compose(image=image, bboxes=self.boxes[item], labels=np.arange(BOXES))
        return made["image"], {"boxes": made["bboxes"], "labels": made["labels"]}

    @staticmethod
    def collate(samples: list[Any]) -> tuple[torch.Tensor, list[dict[str, np.ndarray]]]:
        """The boxes stay arrays, because a worker sends many small tensors slowly."""
        images, targets = zip(*samples, strict=True)
        return torch.utils.data.default_collate(images), [*targets]


def write_masks(photos: list[Path], folder: Path) -> list[Path]:
    rng, masks = np.random.default_rng(0), [folder / f"{n}.png" for n in range(len(photos))]
    for photo, path in zip(photos, masks, strict=True):
        with Image.open(photo) as image:
            blocks = Image.fromarray(rng.integers(0, 20, (8, 8), np.uint8))
            blocks.resize(image.size, Image.Resampling.NEAREST).save(path, compress_level=1)
    return masks


def make_boxes(photos: list[Path]) -> list[np.ndarray]:
    rng, boxes = np.random.default_rng(0), []
    for photo in photos:
        corners = rng.uniform(0, 0.5, (BOXES, 2))
        fractions = np.hstack([corners, corners + rng.uniform(0.1, 0.5, (BOXES, 2))])
        with Image.open(photo) as image:
            boxes.append((fractions * (image.size * 2)).astype(np.float32))
    return boxes


def theirs(dataset: WithMasks | WithBoxes, workers: int) -> Batches:
    def finished(batch: Any) -> torch.Tensor:
        images, targets = batch
        if isinstance(targets, torch.Tensor):
            targets.long()
        return normalised(images)

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = torch.utils.data.DataLoader(
        dataset, BATCH, True, collate_fn=dataset.collate, **options
    )
    return endless(loader, finished)


def best_workers(dataset: WithMasks | WithBoxes, seconds: float) -> int:
    """Return the worker count at which torch's loader is fastest."""
    cores = usable_cores()
    counts = sorted({0, cores // 2, cores, cores + 1, 2 * cores})
    return max(counts, key=lambda workers: rate(theirs(dataset, workers), seconds))


def ours(cache: Path, augment: Any, **given: Any) -> Batches:
    """The first epoch is not timed, because the first access to a mapped page is slow."""
    samples = stoker.Samples(cache_dir=cache, **given)
    loader = stoker.DataLoader(samples, BATCH, True, augment=augment)
    for _ in loader:
        pass
    return endless(loader, lambda batch: batch["index"])


def set_up(photos: list[Path], masks: list[Path], cache: Path) -> str:
    """Return a row of the set-up times with an empty and a warm cache, and the peak memory."""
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


def main(photos: list[Path], scratch: Path, seconds: float, rounds: int) -> None:
    torch.set_num_threads(1)
    masks, boxes, cache = write_masks(photos, scratch), make_boxes(photos), scratch / "cache"
    starts = [set_up(photos[::n], masks[::n], cache) for n in (10, 1)]
    rotating = albumentations.Compose(with_rotation())
    tasks = {
        "Images alone": (AUGMENT, {}, None),
        "Two views": (AUGMENT, {"image": fields.Image(photos, views=2)}, None),
        "Masks": (AUGMENT, {"mask": fields.Mask(masks)}, WithMasks(photos, masks, crop_and_flip())),
        "Masks, with rotation and scale jitter": (
            rotating,
            {"mask": fields.Mask(masks)},
            WithMasks(photos, masks, with_rotation()),
        ),
        "Boxes, with rotation and scale jitter": (
            rotating,
            {"targets": fields.Boxes(boxes, [range(BOXES)] * len(photos))},
            WithBoxes(photos, boxes, with_rotation()),
        ),
    }
    print("| Task | Stoker, samples/s | albumentations, samples/s | Its workers | Ratio |")
    for name, (augment, given, dataset) in tasks.items():
        loaders = [ours(cache, augment, **{"image": fields.Image(photos)} | given)]
        if dataset:
            loaders.append(theirs(dataset, workers := best_workers(dataset, seconds)))
        rates: list[list[float]] = [[] for _ in loaders]
        for own, batches in [*zip(rates, loaders, strict=True)] * rounds:
            # The other loader may still be filling its queue.
            time.sleep(seconds / 2)
            own.append(rate(batches, seconds))
        medians = [*map(statistics.median, rates)]
        cells = [
            f"{median:,.0f} ({min(own):,.0f} to {max(own):,.0f})"
            for median, own in zip(medians, rates, strict=True)
        ]
        cells += [str(workers), f"{medians[0] / medians[1]:.1f}"] if dataset else [""] * 3
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\n| Images with masks | Set-up, cold | Warm | Peak Python memory |", *starts, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="photos in class folders")
    parser.add_argument("--photos", type=int, help="use only this many photos")
    parser.add_argument("--seconds", type=float, default=2, help="the length of each timing")
    parser.add_argument("--rounds", type=int, default=3)
    typed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = sorted(typed.folder.glob("*/*"))[: typed.photos]
        main(chosen, Path(scratch), typed.seconds, typed.rounds)
