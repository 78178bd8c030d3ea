"""Networks for images: a small ResNet that needs no download, and pretrained networks."""

import inspect
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Lt
from torch import nn

from stoker import UserError
from stoker.images import Size, sides_of
from stoker.pretrained import (
    downloading,
    from_hub,
    load_model,
    timm_config,
    torchvision_weights,
)


class CifarResNet(nn.Module):
    """The usual ResNet-9. `resnet8` leaves out the first convolution, and runs a third faster."""

    def __init__(
        self,
        num_classes: int,
        name: Literal["resnet8", "resnet9"] = "resnet9",
        width: Annotated[int, Ge(1)] = 16,
        dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        super().__init__()
        stem = [_conv(3, width)] if name == "resnet9" else []
        self.features = nn.Sequential(
            *stem,
            _conv(width if stem else 3, 2 * width, pool=True),
            _Residual(2 * width),
            _conv(2 * width, 4 * width, pool=True),
            _conv(4 * width, 8 * width, pool=True),
            _Residual(8 * width),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8 * width, num_classes))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Small logits keep training stable at the high learning rates that short schedules need.
        return self.head(self.features(images).amax(dim=(2, 3))) / 8


class _Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(_conv(channels, channels), _conv(channels, channels))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input + super().forward(input)


def _conv(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    # Initialise the convolution as the identity, which makes it learn faster.
    nn.init.dirac_(conv.weight[:inputs])
    return nn.Sequential(
        conv,
        # Pooling before batch norm leaves only a quarter of the values to normalise.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def timm_network(
    num_classes: int, name: str, pretrained: bool, image_size: Size, **options: Any
) -> nn.Module:
    """Build a timm network (`model=timm`). Extra keys under `model` go to `timm.create_model`."""
    import timm

    config, sides = timm_config(name), sides_of(image_size)
    # A network with a fixed input size, such as a ViT, needs `img_size` so that timm can adapt it.
    if config.get("fixed_input_size"):
        options["img_size"] = image_size if isinstance(image_size, int) else sides
    with downloading(name, pretrained):
        network = timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **options)
    if config.get("fixed_input_size") and sides != sides_of(side := config["input_size"][-1]):
        # Some networks accept `img_size` but ignore it, so try one image of that size.
        try:
            with torch.no_grad():
                network.eval()(torch.zeros(1, 3, *sides))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"model.name={name} needs data.image_size={side}.") from error
    return network.train()


def torchvision_network(
    num_classes: int, name: str, pretrained: bool, image_size: Size
) -> nn.Module:
    """Build a torchvision network (`model=torchvision`), with a new head for these classes."""
    from torchvision import models

    weights = torchvision_weights(name)
    if name in ("googlenet", "inception_v3"):
        raise UserError(f"model.name={name} has extra outputs for training. Use model=timm for it.")
    if name.startswith(("vit_", "maxvit_")) and sides_of(image_size) != (224, 224):
        raise UserError(f"model.name={name} needs data.image_size=224. model=timm takes any size.")
    with downloading(name, pretrained):
        network = models.get_model(name, weights=weights if pretrained else None)

    # The head is the last layer with weights. It is linear, except for SqueezeNet's convolution.
    layers = [
        item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)
    ]
    path, head = layers[-1]
    inputs = head.weight.shape[1]
    is_linear = isinstance(head, nn.Linear)
    fresh = nn.Linear(inputs, num_classes) if is_linear else nn.Conv2d(inputs, num_classes, 1)
    network.set_submodule(path, fresh)
    return network


class HuggingFaceNetwork(nn.Module):
    """A Hugging Face image classifier (`model=huggingface`).

    `definition` is the model's config as JSON, which checkpoints store. With a `definition`, the
    network is rebuilt without a download.
    """

    def __init__(self, num_classes: int, name: str, definition: str | None = None) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        with from_hub(name, "an image classifier"):
            self.model = load_model(
                AutoModelForImageClassification, name, definition, num_labels=num_classes
            )
        self.definition = self.model.config.to_json_string(use_diff=False)
        # A ViT accepts a new image size only if it is told to interpolate its position embeddings.
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        # `from_pretrained` returns the model in eval mode.
        self.train()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images, **self.options).logits
