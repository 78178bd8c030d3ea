"""Photos, and transforms of each library whose parameters are fixed or random."""

import warnings
from functools import cache

import albumentations as A
import cv2
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torchvision import transforms as v1
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NEAREST, BILINEAR, BICUBIC, LANCZOS = (
    v1.InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS")
)


@cache
def photo(height=90, width=120, name="china.jpg"):
    return Image.fromarray(load_sample_image(name)).resize(
        (width, height), Image.Resampling.BICUBIC
    )


def levels(image, std=1.0):
    """Return any library's result as HWC pixel values. `std` undoes a normalisation's scale."""
    if isinstance(image, torch.Tensor):
        image = image.permute(1, 2, 0).numpy()
    values = np.atleast_3d(np.asarray(image))
    return values * 255.0 * np.asarray(std) if values.dtype.kind == "f" else values.astype(float)


def error(ours, theirs, std=1.0):
    """Return the mean difference in levels of 255, once the types and shapes are known to agree."""
    assert type(ours) is type(theirs)
    assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(levels(ours, std) - levels(theirs, std)).mean()


def fixed_torchvision(T):
    """Return transforms of `v1` or `v2` that draw nothing."""
    return [
        T.Resize(64),
        T.Resize((150, 131)),
        T.Resize(70, max_size=80),
        T.Resize((33, 47), BICUBIC),
        T.Resize((100, 140), BICUBIC),
        T.Resize((50, 170), NEAREST),
        T.Resize((41, 53), antialias=False),
        T.CenterCrop(61),
        T.CenterCrop((100, 77)),
        T.RandomResizedCrop((64, 80), (1, 1), (0.8, 0.8)),
        T.RandomResizedCrop(101, (1, 1), (2.5, 2.5), BICUBIC),
        T.Pad(5, fill=(10, 200, 30)),
        T.Pad([3, 9], padding_mode="edge"),
        T.Pad([1, 2, 13, 4], padding_mode="reflect"),
        T.Pad(11, padding_mode="symmetric"),
        T.RandomHorizontalFlip(1),
        T.RandomVerticalFlip(1),
        T.RandomRotation((17, 17)),
        T.RandomRotation((-100, -100), BILINEAR, fill=128),
        T.RandomRotation((31, 31), center=(10, 20)),
        T.RandomAffine((12, 12), scale=(1.2, 1.2), shear=(8, 8, -5, -5), interpolation=BILINEAR),
        T.RandomAffine((-40, -40), scale=(0.7, 0.7), shear=(20, 20), fill=(255, 0, 9)),
        T.ColorJitter(brightness=(1.37, 1.37)),
        T.ColorJitter(contrast=(0.61, 0.61)),
        T.ColorJitter(contrast=(1.53, 1.53)),
        T.ColorJitter(saturation=(1.71, 1.71)),
        T.ColorJitter(hue=(0.13, 0.13)),
        T.ColorJitter(hue=(-0.41, -0.41)),
        T.Grayscale(3),
        T.RandomGrayscale(1),
        T.GaussianBlur(23, (1.7, 1.7)),
        T.GaussianBlur((3, 7), (2.5, 2.5)),
        T.GaussianBlur(23, (5, 5)),
        T.RandomPosterize(3, 1),
        T.RandomSolarize(150, 1),
        T.RandomInvert(1),
        T.RandomAdjustSharpness(1.8, 1),
        T.RandomAdjustSharpness(0.2, 1),
        T.RandomAutocontrast(1),
        T.RandomEqualize(1),
        T.RandomApply([T.RandomInvert(1), T.Pad(2)], 1),
        T.RandomChoice([T.RandomInvert(1), T.Pad(2)], [0, 1]),
    ]


def shift_scale_rotate(**settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return A.ShiftScaleRotate(**settings)


def fixed_albumentations():
    warp = {"scale": (1.2, 1.2), "rotate": (25, 25), "shear": (9, 9), "p": 1}
    return [
        A.Resize(64, 50),
        A.Resize(130, 171, cv2.INTER_CUBIC),
        A.Resize(40, 51, cv2.INTER_CUBIC),
        A.Resize(37, 51, cv2.INTER_AREA),
        A.Resize(137, 51, cv2.INTER_AREA),
        A.Resize(37, 151, cv2.INTER_NEAREST),
        A.LongestMaxSize(77),
        A.SmallestMaxSize(101),
        A.SmallestMaxSize(max_size_hw=(None, 60)),
        A.CenterCrop(21, 27),
        A.CenterCrop(101, 31, pad_if_needed=True, fill=77, fill_mask=9),
        A.RandomResizedCrop((64, 80), (1, 1), (0.1, 0.1)),
        A.PadIfNeeded(131, 140, fill=(1, 2, 250), fill_mask=7),
        A.PadIfNeeded(100, 131, position="top_right", border_mode=cv2.BORDER_REFLECT_101),
        A.PadIfNeeded(None, None, 32, 32, border_mode=cv2.BORDER_REFLECT),
        A.Pad((1, 2, 3, 4), border_mode=cv2.BORDER_REPLICATE),
        A.HorizontalFlip(1),
        A.VerticalFlip(1),
        A.Transpose(1),
        A.Rotate((33, 33), p=1),
        A.Affine(translate_px={"x": (7, 7), "y": (-3, -3)}, fill=90, fill_mask=3, **warp),
        A.Affine(translate_percent=(0.1, 0.1), border_mode=cv2.BORDER_REFLECT_101, **warp),
        A.Affine(interpolation=cv2.INTER_CUBIC, border_mode=cv2.BORDER_REFLECT, **warp),
        A.Affine(interpolation=cv2.INTER_NEAREST, border_mode=cv2.BORDER_REPLICATE, **warp),
        shift_scale_rotate(
            shift_limit=(0.05, 0.05), scale_limit=(-0.2, -0.2), rotate_limit=(10, 10), p=1
        ),
        A.RandomBrightnessContrast((0.13, 0.13), (-0.21, -0.21), p=1),
        A.RandomGamma((73, 73), p=1),
        A.HueSaturationValue((13.6, 13.6), (-20.7, -20.7), (10.8, 10.8), p=1),
        A.HueSaturationValue((-7.6, -7.6), (25.7, 25.7), (-18.8, -18.8), p=1),
        A.ColorJitter((1.27, 1.27), (1, 1), (1, 1), (0, 0), p=1),
        A.ColorJitter((1, 1), (0.73, 0.73), (1, 1), (0, 0), p=1),
        A.ColorJitter((1, 1), (1, 1), (1.43, 1.43), (0, 0), p=1),
        A.ColorJitter((1, 1), (1, 1), (1, 1), (-0.11, -0.11), p=1),
        A.ToGray(p=1),
        A.InvertImg(p=1),
        A.Solarize((0.6, 0.6), p=1),
        A.Posterize(3, p=1),
        A.Equalize(p=1),
        A.AutoContrast(method="pil", p=1),
        A.GaussianBlur((5, 5), (1.5, 1.5), p=1),
        A.GaussianBlur(0, (2.1, 2.1), p=1),
        A.OneOf([A.InvertImg(p=0.001), A.Transpose(p=0)], p=1),
    ]


def random_torchvision(T):
    return [
        T.RandomResizedCrop(24),
        T.RandomResizedCrop(24, (0.7, 1), (2, 3)),
        T.RandomCrop(24, padding=[3, 9]),
        T.RandomCrop((40, 30), pad_if_needed=True),
        T.RandomHorizontalFlip(0.3),
        T.RandomRotation((-10, 70)),
        T.RandomAffine(20, (0.1, 0.3), (0.7, 1.1), (-5, 20, 0, 10)),
        T.RandomPerspective(0.6, 0.8),
        T.ColorJitter(0.8, 0.8, 0.8, 0.2),
        T.GaussianBlur(9, (0.3, 3)),
        T.RandAugment(3, 20),
        T.TrivialAugmentWide(),
        T.AutoAugment(),
        T.RandomChoice([T.RandomInvert(0.5), T.RandomGrayscale(1)], [0.8, 0.2]),
        T.RandomApply([T.RandomVerticalFlip(), T.RandomSolarize(99)], 0.4),
        T.RandomOrder([T.RandomSolarize(99, 1), T.RandomInvert(1)]),
        T.Compose([T.PILToTensor(), T.RandomErasing(0.8, value=(0, 255, 0))]),
        T.Compose(
            [T.PILToTensor(), T.ConvertImageDtype(torch.float), T.RandomErasing(1, value="random")]
        ),
    ]


def random_albumentations():
    return [
        A.RandomResizedCrop((24, 24)),
        A.RandomCrop(20, 40, pad_if_needed=True, pad_position="random"),
        A.RandomRotate90(),
        A.D4(),
        A.SmallestMaxSize([20, 30]),
        shift_scale_rotate(shift_limit=0.2, scale_limit=0.3, rotate_limit=(0, 60), p=0.8),
        A.Affine((0.5, 3), translate_px=(-2, 5), shear=(0, 20), balanced_scale=True, p=1),
        A.RandomBrightnessContrast(0.3, (0, 0.5), p=0.7),
        A.RandomGamma((50, 200), p=1),
        A.HueSaturationValue(p=1),
        A.ColorJitter((0.3, 1.7), (0.3, 1.7), (0.3, 1.7), (-0.2, 0.2), p=1),
        A.Posterize((1, 3), p=1),
        A.GaussianBlur((3, 7), p=1),
        A.CoarseDropout((1, 4), (3, 9), (2, 12), fill=(0, 255, 0), p=0.9),
        A.CoarseDropout(p=1),
        A.OneOf([A.InvertImg(p=0.1), A.Transpose(p=0.3)], p=0.7),
        A.Sequential([A.InvertImg(p=0.5), A.VerticalFlip(p=1)], p=0.6),
    ]


def name_of(step):
    if isinstance(step, v1.Compose | v2.Compose):
        return name_of(step.transforms[-1])
    return "v2." * (".v2" in type(step).__module__) + type(step).__name__
