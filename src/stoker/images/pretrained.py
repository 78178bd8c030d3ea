"""Find the preprocessing that a pretrained image model expects.

Image processors keep their settings under many names, and some do more than those say. So a
processor is shown test pictures, and the settings are derived from its output.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from stoker.core.errors import UserError, did_you_mean
from stoker.core.hub import first_line, from_hub
from stoker.images.crops import ModelCrop
from stoker.images.device import Interpolation, ModelInputs, normalize
from stoker.images.rules import program_of

Preprocess = Callable[[Image.Image], torch.Tensor]  # It gives CHW floats.

TOLERANCE = 1.0  # The mean difference on a photo, in levels of 255.
_HEIGHT, _WIDTH, _RISE = 1024, 1536, 240  # Of the picture that shows the geometry.
_PHOTO_WIDTH = 401  # No model's own size, at which its filter would not show.


def inputs_like(preprocess: Preprocess, name: str, channels_last: bool = False) -> ModelInputs:
    """`name` is the model's, for the message if it cannot be matched."""
    try:
        colours = _colours(preprocess, channels_last)
        size, side, squash = _geometry(colours, preprocess)
        for near in (side, side - 1, side + 1):  # It was measured in bytes, so it may be one off.
            inputs = replace(colours, size=size, crop_share=size / near, squash=squash)
            if matching := _with_filter(inputs, preprocess):
                return matching
        raise ValueError("it does more than resize, crop the centre and scale each colour")
    except ValueError as error:
        raise UserError(
            f"This loader cannot match the preprocessing of model.name={name}: {error}. Choose "
            "another model. To train it on other inputs all the same, give it a file in conf/model "
            "with `inputs` of its own, as cifar_resnet.yaml has."
        ) from error


def _colours(preprocess: Preprocess, channels_last: bool) -> ModelInputs:
    """From what becomes of black, white and red."""

    def centre(colour: str) -> np.ndarray:
        values = preprocess(Image.new("RGB", (64, 80), colour)).double().numpy()
        if values.shape != (3, values.shape[-1], values.shape[-1]):
            raise ValueError(f"it gives the shape {[*values.shape]}, not a square of three colours")
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white, red = map(centre, ("black", "white", "red"))
    if not (white > black).all():
        raise ValueError("it does not scale each colour by a fixed amount")
    # The figures are known to about six digits, and then 0.485 comes out as itself.
    mean = tuple(round(value, 6) + 0.0 for value in (black / (black - white)).tolist())
    std = tuple(float(f"{value:.6g}") for value in 1 / (white - black))
    return ModelInputs(mean, std, channels_last, bgr=bool(red[2] > black[2]))


def _geometry(inputs: ModelInputs, preprocess: Preprocess) -> tuple[int, int, bool]:
    """The crop's size, the shorter side before it, and whether the longer side is made as short.

    They show in a picture whose green rises from top to bottom, and whose red and blue rise across.
    """
    rows, columns = np.arange(_HEIGHT)[:, None], np.arange(_WIDTH)
    ramps = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    # Each also rises a little the other way, so that rounding to bytes averages out.
    ramps[..., 1] = _RISE * rows / _HEIGHT + 15 * columns / _WIDTH
    ramps[..., 0] = ramps[..., 2] = _RISE * columns / _WIDTH + 15 * rows / _HEIGHT
    levels = _levels(preprocess(Image.fromarray(ramps)), inputs)
    size = levels.shape[1]
    middle = slice(size // 4, size - size // 4)  # The edges may be padding.
    lines = levels[1, middle, middle].mean(axis=1), levels[0, middle, middle].mean(axis=0)
    # The steeper a ramp has become, the fewer pixels the picture was resized to.
    slopes = (np.polyfit(range(len(line)), line, 1)[0] for line in lines)
    height, width = (round(_RISE / max(slope, 0.01)) for slope in slopes)
    return size, max(2, height), width < 1.25 * height


def _with_filter(inputs: ModelInputs, preprocess: Preprocess) -> ModelInputs | None:
    """The filter and rounding that give a real photo as `preprocess` does, if any do."""
    assert inputs.size and inputs.crop_share
    side = round(inputs.size / inputs.crop_share)
    # With 4n + 3 rows to spare, rounding down and rounding to even give different crops.
    rows = max(side, inputs.size) + 4
    rows += (3 - (rows - inputs.size)) % 4
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as whole:
        photo = whole.crop((0, 0, _PHOTO_WIDTH, math.ceil(rows * _PHOTO_WIDTH / side)))
    expected = preprocess(photo)
    choices = [
        replace(inputs, interpolation=interpolation, rounds_down=rounds_down)
        for interpolation in get_args(Interpolation)
        for rounds_down in (False, True)
    ]
    differences = [_difference(choice, photo, expected) for choice in choices]
    return choices[np.argmin(differences)] if min(differences) <= TOLERANCE else None


def _difference(inputs: ModelInputs, photo: Image.Image, expected: torch.Tensor) -> float:
    crop = ModelCrop(expected.shape[1]).for_model(inputs)
    pixels = program_of(crop.rule()).apply(np.asarray(photo))[None]
    [ours] = normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2), inputs)
    return float(np.abs(_levels(ours, inputs) - _levels(expected, inputs)).mean())


def _levels(values: torch.Tensor, inputs: ModelInputs) -> np.ndarray:
    mean, std = np.reshape([inputs.mean, inputs.std], (2, 3, 1, 1))
    return 255 * (values.numpy() * std + mean)


def timm_inputs(name: str) -> ModelInputs:
    """What a timm model expects of its images."""
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(timm_config(name))
    inputs = inputs_like(create_transform(**config), name, channels_last=True)
    return replace(inputs, crop_share=config["crop_pct"])  # Unrounded, it holds at other sizes too.


def torchvision_inputs(name: str) -> ModelInputs:
    """What a torchvision model expects of its images."""
    return inputs_like(torchvision_weights(name).transforms(), name, channels_last=True)


def huggingface_inputs(name: str) -> ModelInputs:
    """What a transformers model expects of its images."""
    from transformers import AutoImageProcessor

    with from_hub(name, "an image classifier"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return inputs_like(lambda image: processor(image, return_tensors="pt").pixel_values[0], name)


def timm_config(name: str) -> dict[str, Any]:
    """timm's description of a model's pretrained weights."""
    import timm

    known = timm.list_pretrained()
    if name not in known and name not in timm.list_models():
        hint = did_you_mean(name, [*timm.list_models(), *known]) or " See timm.list_pretrained()."
        raise UserError(f"model.name={name} is not a timm network.{hint}")
    return timm.get_pretrained_cfg(name).to_dict()


def torchvision_weights(name: str) -> Any:
    """The default pretrained weights of a torchvision classifier."""
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        hint = did_you_mean(name, known) or " See torchvision.models.list_models()."
        raise UserError(f"model.name={name} is not a torchvision classifier.{hint}")
    return models.get_model_weights(name)["DEFAULT"]


@contextmanager
def downloading(name: str, pretrained: bool) -> Iterator[None]:
    """Turn a failure to fetch a model's weights into one message."""
    try:
        yield
    except Exception as error:  # Each HTTP client has errors of its own.
        if not pretrained or isinstance(error, TypeError):
            raise
        raise UserError(
            f"The pretrained weights of {name} cannot be fetched: {first_line(error)}\n"
            "Check the network, or train from scratch with model.pretrained=false."
        ) from error
