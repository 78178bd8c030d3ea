"""Write a network as ONNX, as safetensors, or as a folder for `from_pretrained`."""

import copy
import logging
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.console import log
from stoker.errors import UserError
from stoker.export.description import whole_tokenizer
from stoker.runs.predictor import Predictor
from stoker.training.finetune import last_layer


class WholeModel(nn.Module):
    """From the network's inputs to what `task=predict` gets: probabilities, or values in units."""

    def __init__(self, predictor: Predictor, names: list[str], gives_pairs: bool) -> None:
        super().__init__()
        self.module, self.step = predictor.module, predictor.step
        self.names, self.gives_pairs = names, gives_pairs

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        batch: Any = dict(zip(self.names, inputs, strict=True))
        if self.gives_pairs:
            batch = (batch if len(inputs) > 1 else inputs[0]), inputs[0].new_zeros(len(inputs[0]))
        outputs = self.step(batch)
        if isinstance(outputs, Mapping):
            return outputs["scores"] if "scores" in outputs else next(iter(outputs.values()))
        return outputs[0] if isinstance(outputs, tuple) else outputs


def write_onnx(model: WholeModel, inputs: dict[str, torch.Tensor], folder: Path) -> None:
    """The batch size is free, and so is the length of texts."""
    free = {0: "batch", 1: "length"} if "input_ids" in inputs else {0: "batch"}
    shapes = [{0: "batch"} if name == "features" else free for name in inputs]
    # The exporter would take a size of 1 for fixed.
    examples = [torch.cat([tensor[:2]] * 2).contiguous() for tensor in inputs.values()]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                model.eval(),
                (examples,),
                input_names=list(inputs),
                output_names=["outputs"],
                dynamic_shapes=(shapes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        log.debug("The exporter failed.", exc_info=error)
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch cannot turn this model into ONNX: {cause}\nThe whole error is in run.log. "
            "task.format=safetensors writes the weights instead."
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold tracebacks, with the paths of this machine.
    program.save(folder / "model.onnx")


def write_safetensors(network: nn.Module, folder: Path) -> None:
    """The network's weights and buffers, under the names that its own `state_dict` has."""
    from safetensors.torch import save_file

    tensors = {k: v for k, v in network.state_dict().items() if torch.is_tensor(v)}
    separate = {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    save_file(separate, folder / "model.safetensors")


def write_huggingface(predictor: Predictor, description: dict[str, Any], folder: Path) -> None:
    """If the network is one of transformers: it, its labels, and its tokenizer or processor."""
    models = (layer for layer in predictor.network.modules() if hasattr(layer, "save_pretrained"))
    if (original := next(models, None)) is None or "features" in description:
        return
    import transformers

    model: Any = copy.deepcopy(original)
    names, problems = (
        description["names"],
        {"tags": "multi_label_classification", "values": "regression"},
    )
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: number for number, name in enumerate(names)}
    model.config.problem_type = problems.get(description["targets"], "single_label_classification")
    if "value_mean" in description:
        _unstandardise(model.get_submodule(last_layer(model)), description)
    companion = None
    if tokenizer := predictor.trained.facts.get("tokenizer"):
        backend = whole_tokenizer(tokenizer)
        companion = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend,
            pad_token=backend.padding["pad_token"],
            padding_side=tokenizer.pad_side,
            model_max_length=tokenizer.max_length,
            model_input_names=description["text"]["inputs"],
        )
    elif (images := description.get("images")) and not images["bgr"]:
        companion = None if images["full_depth"] else _processor(images)
        if getattr(predictor.network, "options", {}).get("interpolate_pos_encoding"):
            model = _for_size(model, images["size"])
    transformers.logging.disable_progress_bar()
    for part in filter(None, (model, companion)):
        part.save_pretrained(folder / "huggingface")


def _unstandardise(layer: Any, description: dict[str, Any]) -> None:
    """Make the last layer give values in their own units, as no module follows it there."""
    mean, std = (layer.weight.new_tensor(description[n]) for n in ("value_mean", "value_std"))
    if layer.bias is None:
        log.warning("The Hugging Face model gives standardised values. model.json has the scales.")
        return
    layer.weight.data *= std[:, None]
    layer.bias.data = layer.bias.data * std + mean


@torch.no_grad()
def _for_size(model: Any, size: int) -> Any:
    """A ViT that was trained at another size, with its positions interpolated once and for all."""
    image = torch.rand(1, getattr(model.config, "num_channels", 3), size, size)
    expected = model(pixel_values=image, interpolate_pos_encoding=True).logits
    with suppress(ValueError, RuntimeError):
        if torch.allclose(model(pixel_values=image).logits, expected, atol=1e-4):
            return model
    with suppress(ValueError, RuntimeError, AttributeError, TypeError):
        config, weights = copy.deepcopy(model.config), model.state_dict()
        getattr(config, "vision_config", config).image_size = size
        resized = type(model)(config).eval()
        for name, weight in resized.state_dict().items():
            if weight.shape != weights[name].shape:
                part = model.get_submodule(name.partition(".position_embedding")[0])
                tokens = weight.reshape(1, -1, weight.shape[-1])
                weights[name] = part.interpolate_pos_encoding(tokens, size, size).reshape(
                    weight.shape
                )
        resized.load_state_dict(weights)
        if torch.allclose(resized(pixel_values=image).logits, expected, atol=1e-4):
            return resized
    log.warning(
        "Call the Hugging Face model with interpolate_pos_encoding=True, as it was trained."
    )
    return model


def _processor(images: dict[str, Any]) -> Any:
    from PIL import Image
    from transformers import BitImageProcessor  # It resizes, crops and normalises, and no more.

    side = int(images["size"] / images["share"] + 1e-6)
    return BitImageProcessor(
        size={"height": side, "width": side} if images["squash"] else {"shortest_edge": side},
        resample=Image.Resampling[images["interpolation"].upper()],
        crop_size=images["size"],
        image_mean=images["mean"],
        image_std=images["std"],
    )
