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
    """What a network expects of its images."""

    mean: Annotated[Sequence[float], Len(3, 3)] = (0.485, 0.456, 0.406)
    std: Annotated[Sequence[Annotated[float, Gt(0)]], Len(3, 3)] = (0.229, 0.224, 0.225)
    channels_last: bool = False  # Faster for most convolutions, but `x.view(n, -1)` fails on it.
    bgr: bool = False  # Blue comes first, also in `mean` and `std`.
    # How a pretrained model's own preprocessing resizes and crops, for `ModelCrop` to follow.
    size: int | None = None  # The side that it was trained at. data.image_size decides.
    crop_share: Annotated[float, Gt(0)] | None = None  # timm's crop_pct. Above 1, it pads.
    squash: bool = False  # It resizes both sides to one length, whatever the photo's shape.
    interpolation: Interpolation = "bilinear"
    rounds_down: bool = False  # Where the centre lies between pixels. Otherwise it rounds to even.

    @classmethod
    def among(cls, values: dict[str, Any]) -> "ModelInputs":
        return cls(**{key: values[key] for key in values.keys() & cls.__annotations__.keys()})

    def scales(self, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and deviation of each channel. Any but three have those of the colours' mean."""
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
    """On Apple's GPU, batch norm in that layout could give wrong gradients before torch 2.14."""
    return device_type != "mps" or torch.__version__ >= "2.14"


def normalize(images: torch.Tensor, inputs: ModelInputs) -> torch.Tensor:
    """NCHW values from 0 to 255 become normalised floats."""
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
    """From a normalised batch to pictures, as NHWC bytes of RGB."""
    mean, std = torch.tensor(inputs.scales(images.shape[1]))[..., None, None]
    values = 255 * (images.detach().cpu().float() * std + mean)
    return as_pictures(values.flip(1) if inputs.bgr and images.shape[1] == 3 else values)


def as_pictures(images: torch.Tensor) -> np.ndarray:
    """The same from values between 0 and 255. They show three bands, or else one."""
    shown = images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)
    return shown.float().clamp(0, 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def executed(images: torch.Tensor, drawn: Drawn) -> torch.Tensor:
    """Run instructions on a batch: by the kernel for uint8 on the CPU, and otherwise by torch."""
    return (
        _by_kernel(images, drawn, Output())
        if _is_for_kernel(images)
        else run_batch(images, drawn.steps)
    )


def _is_for_kernel(images: torch.Tensor) -> bool:
    """On a CPU, bytes take the code that the workers use, so both give the very same floats."""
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
    """Each as a whole image: broadcasting over runs of three channels would not vectorise."""
    values = upload(np.array([1 / (255 * np.array(std)), -np.array(mean) / std]), device)
    both = values.view(2, -1, 1, 1).expand(2, -1, *size).contiguous(memory_format=layout)
    return both[:1], both[1:]


@dataclass(frozen=True)
class Mixing:
    """`mixup` and `cutmix` are the alpha of a Beta distribution, and `erase` is a chance."""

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
        """The entries of the batch that change. `num_classes` is 0 for tags and values."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        rng = np.random.default_rng([seed, 2])  # The loader and the colours have other streams.
        if self.erase:
            # After normalisation, the rule's fill of 0 is the mean colour.
            shapes = ImagePointers.of_shapes(np.tile(images.shape[2:], (len(images), 1)))
            erased = run_batch(images, self._erasing.draw(shapes, int(rng.integers(2**62))).steps)
            images = torch.empty_like(images).copy_(erased)
        if not (self.mixup or self.cutmix):
            return {"image": images}

        # Each sample is mixed with the one before it, and `share` is that one's part.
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
