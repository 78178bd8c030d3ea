"""The training pipelines that `transforms.py` times, each as its users write it.

The first seven are the ones that the kernel was tuned on. Those in `untuned` come from public
projects, and can be made for any image size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import albumentations as a
from albumentations.pytorch import ToTensorV2
from timm.data import create_transform
from torchvision import transforms as t

from workloads import MEAN, STD

BICUBIC = t.InterpolationMode.BICUBIC


@dataclass(frozen=True)
class Pipeline:
    transform: Any
    # The nearest steps in albumentations, up to normalising, if it has such steps.
    in_albumentations: list[Any] | None = None
    # The same for DALI, as a function of its `fn` module and a batch of images.
    in_dali: Callable[[Any, Any], Any] | None = None
    # The peers' pixels are cached at this size, if the pipeline starts with a fixed resize.
    stored: tuple[int, int] | None = None
    is_cifar: bool = False


def torchvision(*steps: Any, then: Any = None) -> t.Compose:
    return t.Compose([*steps, t.ToTensor(), t.Normalize(MEAN, STD), *filter(None, [then])])


def albumentations(*steps: Any) -> a.Compose:
    return a.Compose([*steps, a.Normalize(), ToTensorV2()])


def dali_crop(fn: Any, images: Any) -> Any:
    return fn.random_resized_crop(images, size=[224, 224], antialias=False)


def dali_rotation(fn: Any, images: Any, degrees: float) -> Any:
    from nvidia.dali.types import INTERP_NN

    angle = fn.random.uniform(range=(-degrees, degrees))
    return fn.rotate(images, angle=angle, keep_size=True, fill_value=0, interp_type=INTERP_NN)


def dali_jitter(fn: Any, images: Any, strength: float, hue: float = 0) -> Any:
    names, factors = ("brightness", "contrast", "saturation"), (1 - strength, 1 + strength)
    drawn = {name: fn.random.uniform(range=factors) for name in names}
    return fn.color_twist(images, **drawn, hue=fn.random.uniform(range=(-hue, hue + 1e-6)))


def dali_trivial(fn: Any, images: Any) -> Any:
    from nvidia.dali.auto_aug.trivial_augment import trivial_augment_wide

    return trivial_augment_wide(dali_crop(fn, images), shape=[224, 224])


def dali_deit(fn: Any, images: Any) -> Any:
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    # timm skips each of its two operations half of the time.
    return rand_augment(dali_crop(fn, images), n=1, m=27, shape=[224, 224])


def dali_simclr(fn: Any, images: Any) -> Any:
    images = dali_jitter(fn, dali_crop(fn, images), 0.8, hue=72)
    return fn.gaussian_blur(images, sigma=fn.random.uniform(range=(0.1, 2)))


def dali_kaggle(fn: Any, images: Any) -> Any:
    images = dali_crop(fn, images)
    # Each step applies half of the time.
    if fn.random.coin_flip():
        images = dali_rotation(fn, images, 45)
    if fn.random.coin_flip():
        images = dali_jitter(fn, images, 0.2, hue=40)
    return images


def dali_cifar(fn: Any, images: Any) -> Any:
    images = fn.crop(images, crop=[40, 40], out_of_bounds_policy="pad", fill_values=0)
    place = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
    return dali_rotation(fn, fn.crop(images, crop=[32, 32], **place), 15)


def kaggle_steps(size: int) -> list[Any]:
    steps = [a.RandomResizedCrop((size, size)), a.Transpose(), a.HorizontalFlip(), a.VerticalFlip()]
    return [*steps, a.ShiftScaleRotate(), a.HueSaturationValue(), a.RandomBrightnessContrast()]


def tuned() -> dict[str, Pipeline]:
    crop = [t.RandomResizedCrop(224), t.RandomHorizontalFlip()]
    their_crop = [a.RandomResizedCrop((224, 224)), a.HorizontalFlip()]
    jitter = t.RandomApply([t.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    their_jitter = a.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8)
    deit = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return {
        "RandomResizedCrop, flip": Pipeline(torchvision(*crop), their_crop, dali_crop),
        "Resize, flip, RandomRotation, ColorJitter": Pipeline(
            torchvision(
                t.Resize((224, 224)), crop[1], t.RandomRotation(10), t.ColorJitter(0.4, 0.4, 0.4)
            ),
            [a.HorizontalFlip(), a.Rotate(10, 0, p=1), a.ColorJitter(0.4, 0.4, 0.4, 0, p=1)],
            lambda fn, images: dali_jitter(fn, dali_rotation(fn, images, 10), 0.4),
            stored=(224, 224),
        ),
        "RandomResizedCrop, flip, TrivialAugmentWide, RandomErasing": Pipeline(
            torchvision(*crop, t.TrivialAugmentWide(), then=t.RandomErasing()), None, dali_trivial
        ),
        "timm's DeiT recipe": Pipeline(
            create_transform(224, True, interpolation="bicubic", **deit), None, dali_deit
        ),
        "SimCLR": Pipeline(
            torchvision(*crop, jitter, t.RandomGrayscale(0.2), t.GaussianBlur(23)),
            [*their_crop, their_jitter, a.ToGray(p=0.2), a.GaussianBlur(23, (0.1, 2), p=1)],
            dali_simclr,
        ),
        "albumentations: crop, flips, ShiftScaleRotate, colours": Pipeline(
            albumentations(*kaggle_steps(224)), kaggle_steps(224), dali_kaggle
        ),
        "CIFAR-10: pad-crop, flip, RandomRotation": Pipeline(
            torchvision(t.RandomCrop(32, 4), crop[1], t.RandomRotation(15)),
            [a.Pad(4), a.RandomCrop(32, 32), a.HorizontalFlip(), a.Rotate(15, 0, p=1)],
            dali_cifar,
            is_cifar=True,
        ),
    }


def untuned(size: int) -> dict[str, Pipeline]:
    flip, larger = t.RandomHorizontalFlip(), size * 286 // 256
    tall, crop = (size, size // 2), t.RandomResizedCrop(size, (0.2, 1))
    colours = t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), t.RandomGrayscale(0.2)
    hole = (size * 2 // 5,) * 2
    transforms = {
        "MAE": torchvision(t.RandomResizedCrop(size, (0.2, 1), interpolation=BICUBIC), flip),
        "SupContrast": torchvision(crop, flip, *colours),
        "CycleGAN": torchvision(t.Resize((larger, larger), BICUBIC), t.RandomCrop(size), flip),
        "Person re-identification": torchvision(
            t.Resize(tall, BICUBIC), t.Pad(10), t.RandomCrop(tall), flip
        ),
        # Its JPEG step stays in Python.
        "Google Landmark": albumentations(
            a.HorizontalFlip(),
            a.ImageCompression(quality_range=(99, 100)),
            a.ShiftScaleRotate(0.2, 0.2, 10, p=0.7),
            a.Resize(size, size),
            a.CoarseDropout((1, 1), hole, hole),
        ),
    }
    return {f"{name}, {size}": Pipeline(transform) for name, transform in transforms.items()}
