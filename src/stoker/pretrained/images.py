"""Find a pretrained image model of timm, torchvision or transformers, and the inputs it expects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stoker.errors import UserError, did_you_mean
from stoker.images.device import ModelInputs
from stoker.pretrained.hub import first_line, from_hub
from stoker.pretrained.preprocessing import inputs_like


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
