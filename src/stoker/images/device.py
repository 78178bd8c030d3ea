"""The steps that run on the model's device: augmentation, normalisation, MixUp and CutMix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Gt, Len
from torch.nn.functional import one_hot

from stoker.images.compiled.calls import Drawn, ImagePointers, Output, Program
from stoker.images.compiled.instructions import PACKED, PLANAR, Draw
from stoker.images.rules import COPY, Rule, program_of
from stoker.images.torch_executor import run_batch, upload

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]

ERASED_AREA, ERASED_RATIO = (0.02, 0.33), (0.3, 3.3)  # As in torchvision's RandomErasing.


@dataclass(frozen=True)
class ModelInputs:
    """The preprocessing that a network expects of its images.

    The arguments from `size` on describe how a pretrained model resizes and crops, so that
    `ModelCrop` can do the same.

    Args:
        mean: The mean of each channel, for pixel values from 0 to 1.
        std: The standard deviation of each channel, on the same scale.
        channels_last: If True, batches use the channels-last memory format. That is faster for most
            convolutions, but `x.view(n, -1)` fails on it.
        bgr: If True, the channels are blue, green and red, also in `mean` and `std`.
        size: The side of the images that the model was pretrained on. `data.image_size` decides the
            size of the batches.
        crop_share: The fraction of the resized image that the centre crop keeps, which timm calls
            `crop_pct`. A value above 1 pads the image.
        squash: If True, both sides are resized to the same length, whatever the aspect ratio.
        interpolation: The resampling filter of the resize.
        rounds_down: If True, a crop offset that lies between two pixels is rounded down. Otherwise
            it is rounded to the even pixel.

    Example:
        >>> fields.Image(paths, inputs=ModelInputs(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)))
    """

    mean: Annotated[Sequence[float], Len(3, 3)] = (0.485, 0.456, 0.406)
    std: Annotated[Sequence[Annotated[float, Gt(0)]], Len(3, 3)] = (0.229, 0.224, 0.225)
    channels_last: bool = False
    bgr: bool = False
    size: int | None = None
    crop_share: Annotated[float, Gt(0)] | None = None
    squash: bool = False
    interpolation: Interpolation = "bilinear"
    rounds_down: bool = False

    @classmethod
    def among(cls, values: dict[str, Any]) -> "ModelInputs":
        return cls(**{key: values[key] for key in values.keys() & cls.__annotations__.keys()})

    def scales(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the mean and the standard deviation of each channel.

        With other than three channels, every channel gets the average of the three colours' values.
        """
        mean, std = (
            (*x,) if channels == 3 else (sum(x) / 3,) * channels for x in (self.mean, self.std)
        )
        return mean, std

    @cached_property
    def floats(self) -> Output:
        """The format in which the kernel writes normalised images."""
        mean, std = 255 * np.array(self.mean), 255 * np.array(self.std)
        return Output.floats(mean, std, PACKED if self.channels_last else PLANAR, self.bgr)


def suits_channels_last(device_type: str) -> bool:
    """Return False on MPS before torch 2.14, where channels-last batch norm has wrong gradients."""
    return device_type != "mps" or torch.__version__ >= "2.14"


def normalize(images: torch.Tensor, inputs: ModelInputs) -> torch.Tensor:
    """Convert NCHW pixel values from 0 to 255 to normalised `float32`."""
    if _is_for_kernel(images):
        return _by_kernel(images, None, inputs.floats)
    if inputs.bgr and images.shape[1] == 3:
        images = images.flip(1)
    channels_last = inputs.channels_last and suits_channels_last(images.device.type)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    scale, shift = _scale_and_shift(
        *inputs.scales(images.shape[1]), images.shape[2:], layout, images.device
    )
    out = images.to(torch.float32, memory_format=layout, copy=True)
    return torch.addcmul(shift, out, scale, out=out)


def denormalize(images: torch.Tensor, inputs: ModelInputs) -> np.ndarray:
    """Convert a normalised batch back to images that can be displayed.

    Args:
        images: A normalised batch of shape (N, C, H, W), on any device.
        inputs: The `ModelInputs` that the batch was normalised with.

    Returns:
        A `uint8` RGB array of shape (N, H, W, 3).

    Example:
        >>> pictures = denormalize(batch["image"], ModelInputs())
    """
    mean, std = torch.tensor(inputs.scales(images.shape[1]))[..., None, None]
    values = 255 * (images.detach().cpu().float() * std + mean)
    return as_pictures(values.flip(1) if inputs.bgr and images.shape[1] == 3 else values)


def as_pictures(images: torch.Tensor) -> np.ndarray:
    """Convert NCHW values from 0 to 255 to NHWC `uint8`, from the first three bands or one."""
    shown = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    return shown.float().clamp(0, 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def executed(images: torch.Tensor, drawn: Drawn) -> torch.Tensor:
    """Run instructions on a batch, with the kernel for `uint8` on the CPU and else with torch."""
    return (
        _by_kernel(images, drawn, Output())
        if _is_for_kernel(images)
        else run_batch(images, drawn.steps)
    )


def _is_for_kernel(images: torch.Tensor) -> bool:
    """Return True for `uint8` on the CPU, where the workers' kernel gives identical floats."""
    return images.is_cpu and images.dtype == torch.uint8 and len(images) > 0


def _by_kernel(images: torch.Tensor, drawn: Drawn | None, output: Output) -> torch.Tensor:
    pointers = ImagePointers.of(images.permute(0, 2, 3, 1).numpy())
    batch = (Drawn(drawn.steps, pointers) if drawn else COPY.draw(pointers, 0)).batch(output)
    return torch.from_numpy(output.as_nchw(batch))


@lru_cache(maxsize=16)
def _scale_and_shift(
    mean: tuple[float, ...],
    std: tuple[float, ...],
    size: tuple[int, ...],
    layout: torch.memory_format,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and the shift that normalise pixel values, each as a full-size image.

    Broadcasting over three interleaved channels would not vectorise.
    """
    values = upload(np.array([1 / (255 * np.array(std)), -np.array(mean) / std]), device)
    both = values.view(2, -1, 1, 1).expand(2, -1, *size).contiguous(memory_format=layout)
    return both[:1], both[1:]


@dataclass(frozen=True)
class Mixing:
    """Applies random erasing, MixUp and CutMix to a normalised batch.

    `mixup` and `cutmix` are the alphas of Beta distributions, and `erase` is a probability.
    """

    mixup: float
    cutmix: float
    erase: float

    @cached_property
    def _erasing(self) -> Program:
        return program_of(Rule(Draw.ERASE, ERASED_AREA, ERASED_RATIO).maybe(self.erase))

    def __call__(
        self,
        images: torch.Tensor,
        labels: torch.Tensor,
        num_classes: int,
        seed: int | None,
        features: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """Return the batch entries that change. `num_classes` is 0 unless labels are classes."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        # The 2 separates this random stream from those of the crops and the colour jitter.
        rng = np.random.default_rng([seed, 2])
        if self.erase:
            # After normalisation, the rule's fill of 0 is the mean colour.
            shapes = ImagePointers.of_shapes(np.tile(images.shape[2:], (len(images), 1)))
            erased = run_batch(images, self._erasing.draw(shapes, int(rng.integers(2**62))).steps)
            images = torch.empty_like(images).copy_(erased)
        if not (self.mixup or self.cutmix):
            return {"image": images}

        # Each sample is mixed with the previous sample, whose weight is `share`.
        if self.cutmix and (not self.mixup or rng.random() < 0.5):
            images, share = _cut_and_pasted(images, rng.beta(self.cutmix, self.cutmix), rng)
        else:
            share = rng.beta(self.mixup, self.mixup)
            share = min(share, 1 - share)
            images = images.lerp(_partners(images), share)
        soft = one_hot(labels, num_classes) if num_classes else labels
        soft = soft if soft.is_floating_point() else soft.to(images.dtype)
        mixed = {
            "image": images,
            "label": soft.lerp(_partners(soft), share),
            "own_label": labels,
            "other_label": _partners(labels),
            "other_share": images.new_full((len(images),), share),
        }
        if features is not None:
            mixed["features"] = features + share * (_partners(features) - features)
        return mixed


def _partners(values: torch.Tensor) -> torch.Tensor:
    return torch.cat([values[-1:], values[:-1]])  # Unlike `roll`, this keeps channels last.


def _cut_and_pasted(
    images: torch.Tensor, area: float, rng: np.random.Generator
) -> tuple[torch.Tensor, float]:
    shape = np.array(images.shape[2:])
    centre, half = rng.integers(shape), (shape * math.sqrt(area) / 2).astype(int)
    (top, left), (bottom, right) = (centre - half).clip(0), np.minimum(centre + half, shape)
    box = (..., slice(top, bottom), slice(left, right))
    mixed = images.clone()
    mixed[box] = _partners(images[box])
    return mixed, float((bottom - top) * (right - left) / shape.prod())
