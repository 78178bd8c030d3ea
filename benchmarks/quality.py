"""Measure whether speed costs quality, against torchvision's own code and for the JPEG cache.

python benchmarks/quality.py aliasing photos
python benchmarks/quality.py predictions photos
python benchmarks/quality.py accuracy cifar10
python benchmarks/quality.py jpeg cifar10
"""

import argparse
import statistics
import tempfile
from contextlib import chdir
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import resize

import stoker
from stoker.images import Resize
from stoker.images.decode import decode
from stoker.images.rules import program_of

SIZE = 224
SMALL_RUN = ["model.name=resnet8", "model.width=8", "data.val_share=0", "loader=single"]


def ways(image: np.ndarray) -> list[np.ndarray]:
    """Shrunk by torchvision, by Stoker, and by plain bilinear, which is albumentations' default."""
    ours = program_of(Resize(SIZE).rule()).apply(image)
    theirs = resize(torch.from_numpy(image.copy()).permute(2, 0, 1), [SIZE, SIZE]).permute(1, 2, 0)
    return [way.astype(float) for way in (theirs.numpy(), ours, cv2.resize(image, (SIZE, SIZE)))]


def too_fine(side: int) -> np.ndarray:
    """Noise that is all too fine for the smaller image. Whatever is left of it is aliasing."""
    spectrum = np.fft.fft2(np.random.default_rng(0).normal(size=(side, side)))
    cycles = np.abs(np.fft.fftfreq(side, 1 / side))
    noise = np.fft.ifft2(spectrum * (np.maximum.outer(cycles, cycles) > SIZE / 2)).real
    return np.dstack([(128 + 30 * noise / noise.std()).clip(0, 255).astype(np.uint8)] * 3)


def aliasing(folder: Path) -> None:
    photos = [decode(str(path), None, 120) for path in sorted(folder.glob("*/*"))[:100]]
    print("| Shrunk by | Aliasing: torchvision | Stoker | Plain | Difference: Stoker | Plain |")
    print("| --: |" + " --: |" * 5)
    for side in (246, 280, 291, 336, 448, 672):
        left = [f"{way.std() / 30:.0%}" for way in ways(too_fine(side))]
        crops = [ways(p[:side, :side]) for p in photos if min(p.shape[:2]) >= side]
        gaps = [
            f"{np.mean([np.abs(crop[n] - crop[0]).mean() for crop in crops]):.2f}" for n in (1, 2)
        ]
        print(f"| {side / SIZE:.2f} | {' | '.join(left + gaps)} |")


@torch.inference_mode()
def predictions(folder: Path) -> None:
    """Compare a pretrained ResNet-50's top-1 classes under its transform and the compiled copy."""
    network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = create_transform(**resolve_model_data_config(network))
    compiled, same, gaps = stoker.compile(transform), [], []
    for path in sorted(folder.glob("*/*"))[:100]:
        image = Image.open(path).convert("RGB")
        both = torch.stack([transform(image), compiled(image)])
        same.append(len(network(both).argmax(dim=1).unique()) == 1)
        gaps.append(float((both[0] - both[1]).abs().mean() * 255 * 0.226))
    print(compiled)
    print(f"{sum(same)} of {len(same)} agree. The pixels differ by {np.mean(gaps):.3f} on average.")


class InPython(v2.Compose):
    """A subclass is not compiled, so this runs torchvision's own code."""


def accuracy(folder: Path, seeds: int, epochs: int) -> None:
    """Train on CIFAR-10 with a padded crop, a flip and RandAugment, compiled and in Python."""
    names = "RandomCrop, size: 32, padding: 4", "RandomHorizontalFlip", "RandAugment"
    steps = ", ".join(f"{{_target_: torchvision.transforms.v2.{name}}}" for name in names)
    lists = {
        "compiled": steps,
        "torchvision": f"{{_target_: __main__.InPython, transforms: [{steps}]}}",
    }
    pipelines = {name: [f"augment.train.transforms=[{own}]"] for name, own in lists.items()}
    run = [f"data.root={folder}", *SMALL_RUN, "augment=torchvision"]
    compare([*run, f"trainer.max_epochs={epochs}"], pipelines, seeds)


def jpeg(folder: Path, seeds: int, epochs: int) -> None:
    """Trains on CIFAR-10, whose small images have the most to lose."""
    run = [f"data.root={folder}", *SMALL_RUN]
    formats = {name: [f"data.store_format={name}"] for name in ("raw", "jpeg")}
    compare([*run, f"trainer.max_epochs={epochs}"], formats, seeds)


def compare(run: list[str], pipelines: dict[str, list[str]], seeds: int) -> None:
    with tempfile.TemporaryDirectory() as runs, chdir(runs):
        scores = {
            name: [
                stoker.run(*run, *own, f"seed={n}")["metrics"]["test_accuracy"]
                for n in range(seeds)
            ]
            for name, own in pipelines.items()
        }
    for name, own in scores.items():
        print(f"| {name} | {statistics.mean(own):.1%} | {', '.join(f'{s:.1%}' for s in own)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["aliasing", "predictions", "accuracy", "jpeg"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if args.what == "aliasing":
        aliasing(args.folder)
    elif args.what == "predictions":
        predictions(args.folder)
    elif args.what == "jpeg":
        jpeg(args.folder.resolve(), args.seeds, args.epochs)
    else:
        accuracy(args.folder.resolve(), args.seeds, args.epochs)
