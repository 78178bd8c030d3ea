"""Image networks from timm, torchvision and transformers, and the inputs that each expects."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stoker.errors import UserError, did_you_mean
from stoker.images.device import ModelInputs
from stoker.models.hub import first_line, from_hub, load_classifier
from stoker.models.preprocessing import inputs_like


def timm_network(
    num_classes: int, name: str, pretrained: bool, image_size: int, **options: Any
) -> nn.Module:
    import timm

    if _timm_config(name).get("fixed_input_size"):  # Such as a ViT, which timm then adapts.
        options["img_size"] = image_size
    with _downloading(name, pretrained):
        return timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **options)


def timm_inputs(name: str) -> ModelInputs:
    from timm.data import create_transform, resolve_data_config

    config = resolve_data_config(_timm_config(name))
    inputs = inputs_like(create_transform(**config), name, channels_last=True)
    return replace(inputs, crop_share=config["crop_pct"])  # Unrounded, it holds at other sizes too.


def torchvision_network(
    num_classes: int, name: str, pretrained: bool, image_size: int
) -> nn.Module:
    from torchvision import models

    weights = _torchvision_weights(name)
    if name in ("googlenet", "inception_v3"):
        raise UserError(f"model.name={name} has extra outputs for training. Use model=timm for it.")
    if name.startswith(("vit_", "maxvit_")) and image_size != 224:
        raise UserError(f"model.name={name} needs data.image_size=224. model=timm takes any size.")
    with _downloading(name, pretrained):
        network = models.get_model(name, weights=weights if pretrained else None)

    # The head is the last layer that has weights: a convolution in SqueezeNet, else linear.
    layers = [
        item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)
    ]
    path, head = layers[-1]
    inputs = head.weight.shape[1]
    is_linear = isinstance(head, nn.Linear)
    fresh = nn.Linear(inputs, num_classes) if is_linear else nn.Conv2d(inputs, num_classes, 1)
    network.set_submodule(path, fresh)
    return network


def torchvision_inputs(name: str) -> ModelInputs:
    return inputs_like(_torchvision_weights(name).transforms(), name, channels_last=True)


class HuggingFaceNetwork(nn.Module):
    def __init__(self, num_classes: int, name: str, definition: str | None = None) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        with from_hub(name, "an image classifier"):
            self.model = load_classifier(
                AutoModelForImageClassification, name, num_classes, definition
            )
        self.definition = self.model.config.to_json_string(use_diff=False)
        # A ViT takes images of another size than it was trained on only if it is asked to.
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.train()  # from_pretrained returns it in eval mode.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images, **self.options).logits


def huggingface_inputs(name: str) -> ModelInputs:
    from transformers import AutoImageProcessor

    with from_hub(name, "an image classifier"):
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return inputs_like(lambda image: processor(image, return_tensors="pt").pixel_values[0], name)


def _timm_config(name: str) -> dict[str, Any]:
    import timm

    known = timm.list_pretrained()
    if name not in known and name not in timm.list_models():
        hint = did_you_mean(name, [*timm.list_models(), *known]) or " See timm.list_pretrained()."
        raise UserError(f"model.name={name} is not a timm network.{hint}")
    return timm.get_pretrained_cfg(name).to_dict()


def _torchvision_weights(name: str) -> Any:
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        hint = did_you_mean(name, known) or " See torchvision.models.list_models()."
        raise UserError(f"model.name={name} is not a torchvision classifier.{hint}")
    return models.get_model_weights(name)["DEFAULT"]


@contextmanager
def _downloading(name: str, pretrained: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each HTTP client has errors of its own.
        if not pretrained or isinstance(error, TypeError):
            raise
        raise UserError(
            f"The pretrained weights of {name} cannot be fetched: {first_line(error)}\n"
            "Check the network, or train from scratch with model.pretrained=false."
        ) from error
