"""Find what a pretrained model's own preprocessing does, and check that ours does the same.

Processors keep their settings under many names, and some do more than those say. So they are
shown test pictures, and the settings follow from what comes out.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import get_args

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from stoker.errors import UserError
from stoker.images.crops import ModelCrop
from stoker.images.device import Interpolation, ModelInputs, normalize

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
    pixels = crop.apply([np.asarray(photo)], np.random.default_rng(0))
    [ours] = normalize(torch.from_numpy(pixels).permute(0, 3, 1, 2), inputs)
    return float(np.abs(_levels(ours, inputs) - _levels(expected, inputs)).mean())


def _levels(values: torch.Tensor, inputs: ModelInputs) -> np.ndarray:
    mean, std = np.reshape([inputs.mean, inputs.std], (2, 3, 1, 1))
    return 255 * (values.numpy() * std + mean)
