"""Find the preprocessing that a pretrained image model expects.

Image processors keep their settings under many names, and some do more than their settings say. So
each processor is run on test images, and the settings are derived from its output.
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

# A model's own preprocessing, which returns a CHW float tensor.
Preprocess = Callable[[Image.Image], torch.Tensor]

# The largest mean difference from the model's own preprocessing, in pixel values from 0 to 255.
TOLERANCE = 1.0
# The size of the test image that reveals the geometry, and the range of its gradients.
_HEIGHT, _WIDTH, _RISE = 1024, 1536, 240
# No model uses this size, so the photo is always resampled and reveals the filter.
_PHOTO_WIDTH = 401


def inputs_like(preprocess: Preprocess, name: str, channels_last: bool = False) -> ModelInputs:
    """Derive the `ModelInputs` that reproduce `preprocess`. `name` is used in the error."""
    try:
        colours = _colours(preprocess, channels_last)
        size, side, squash = _geometry(colours, preprocess)
        # The side was measured from uint8 values, so it may be off by one.
        for near in (side, side - 1, side + 1):
            inputs = replace(colours, size=size, crop_share=size / near, squash=squash)
            if matching := _with_filter(inputs, preprocess):
                return matching
        raise ValueError("it does more than resize, crop the centre and scale each colour")
    except ValueError as error:
        raise UserError(
            f"This loader cannot match the preprocessing of model.name={name}: {error}. Choose "
            "another model. To train this model with different preprocessing, give it a file in "
            "conf/model that sets `inputs`, as cifar_resnet.yaml does."
        ) from error


def _colours(preprocess: Preprocess, channels_last: bool) -> ModelInputs:
    """Derive the mean, std and channel order from the output for black, white and red images."""

    def centre(colour: str) -> np.ndarray:
        values = preprocess(Image.new("RGB", (64, 80), colour)).double().numpy()
        if values.shape != (3, values.shape[-1], values.shape[-1]):
            raise ValueError(f"it gives the shape {[*values.shape]}, not a square of three colours")
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white, red = map(centre, ("black", "white", "red"))
    if not (white > black).all():
        raise ValueError("it does not scale each colour by a fixed amount")
    # The values are accurate to about six digits, so rounding recovers a mean such as 0.485.
    mean = tuple(round(value, 6) + 0.0 for value in (black / (black - white)).tolist())
    std = tuple(float(f"{value:.6g}") for value in 1 / (white - black))
    return ModelInputs(mean, std, channels_last, bgr=bool(red[2] > black[2]))


def _geometry(inputs: ModelInputs, preprocess: Preprocess) -> tuple[int, int, bool]:
    """Return the crop size, the shorter side before cropping, and whether the image is squashed.

    They are measured on a test image whose green rises from top to bottom, and whose red and blue
    rise from left to right.
    """
    rows, columns = np.arange(_HEIGHT)[:, None], np.arange(_WIDTH)
    ramps = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
    # Each channel also rises a little along the other axis, so that rounding errors average out.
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
    """Find the filter and rounding that reproduce `preprocess` on a real photo, or return None."""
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
    """Return the preprocessing that a pretrained timm model expects.

    Args:
        name: The model's name in timm.

    Returns:
        The model's normalisation, resize and crop.

    Example:
        >>> timm_inputs("resnet18").mean
        (0.485, 0.456, 0.406)
    """
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(timm_config(name))
    inputs = inputs_like(create_transform(**config), name, channels_last=True)
    # timm's exact fraction is also right at other image sizes, unlike the measured one.
    return replace(inputs, crop_share=config["crop_pct"])


def torchvision_inputs(name: str) -> ModelInputs:
    """Return the preprocessing that a torchvision classifier's default weights expect.

    Args:
        name: The model's name in `torchvision.models`.

    Returns:
        The model's normalisation, resize and crop.

    Example:
        >>> torchvision_inputs("resnet18").size
        224
    """
    return inputs_like(torchvision_weights(name).transforms(), name, channels_last=True)


def huggingface_inputs(name: str) -> ModelInputs:
    """Return the preprocessing that a Hugging Face image model expects.

    Args:
        name: The model's name on the Hugging Face Hub, or a local folder.

    Returns:
        The normalisation, resize and crop of the model's image processor.

    Example:
        >>> inputs = huggingface_inputs("google/vit-base-patch16-224")
    """
    from transformers import AutoImageProcessor

    with from_hub(name, "an image classifier"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return inputs_like(lambda image: processor(image, return_tensors="pt").pixel_values[0], name)


def huggingface_task_inputs(name: str) -> ModelInputs:
    """Return the normalisation that a Hugging Face segmentation or detection model expects.

    Args:
        name: The model's name on the hub, or its folder.

    Example:
        >>> inputs = huggingface_task_inputs("facebook/detr-resnet-50")
    """
    from transformers import AutoImageProcessor

    def preprocess(image: Image.Image) -> torch.Tensor:
        return processor(image.resize((64, 64)), return_tensors="pt").pixel_values[0]

    with from_hub(name, "an image model"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size = preprocess(Image.new("RGB", (64, 64))).shape[-1]
        return replace(_colours(preprocess, channels_last=False), size=size)


def timm_config(name: str) -> dict[str, Any]:
    """Return timm's configuration of a model's pretrained weights.

    Args:
        name: The model's name in timm. An unknown name raises a `UserError` with a suggestion.

    Returns:
        The model's `PretrainedCfg`, as a dict.

    Example:
        >>> timm_config("resnet18")["input_size"]
        (3, 224, 224)
    """
    import timm

    known = timm.list_pretrained()
    if name not in known and name not in timm.list_models():
        hint = did_you_mean(name, [*timm.list_models(), *known]) or " See timm.list_pretrained()."
        raise UserError(f"model.name={name} is not a timm network.{hint}")
    return timm.get_pretrained_cfg(name).to_dict()


def torchvision_weights(name: str) -> Any:
    """Return the default pretrained weights of a torchvision classifier.

    Args:
        name: The model's name. An unknown name raises a `UserError` with a suggestion.

    Returns:
        The `DEFAULT` member of the model's weights enum. Nothing is downloaded.

    Example:
        >>> model = get_model("resnet18", weights=torchvision_weights("resnet18"))
    """
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        hint = did_you_mean(name, known) or " See torchvision.models.list_models()."
        raise UserError(f"model.name={name} is not a torchvision classifier.{hint}")
    return models.get_model_weights(name)["DEFAULT"]


@contextmanager
def downloading(name: str, pretrained: bool) -> Iterator[None]:
    """Turn a failure to download a model's weights into a `UserError`, as a context manager.

    Args:
        name: The model's name, for the message.
        pretrained: If False, nothing is downloaded, so errors are raised unchanged.

    Example:
        >>> with downloading("resnet18", pretrained=True):
        ...     model = timm.create_model("resnet18", pretrained=True)
    """
    try:
        yield
    except Exception as error:  # Each HTTP client has errors of its own.
        if not pretrained or isinstance(error, TypeError):
            raise
        raise UserError(
            f"The pretrained weights of {name} cannot be fetched: {first_line(error)}\n"
            "Check the network, or train from scratch with model.pretrained=false."
        ) from error
