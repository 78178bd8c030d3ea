"""Write a network as ONNX, safetensors or a Hugging Face folder, and check what was written."""

import copy
import io
import json
import logging
import runpy
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.patches import imported_as
from stoker.core.paths import write_text
from stoker.runs.predictor import Predictor
from stoker.samples.labels import GAP
from stoker.training.finetune import last_layer
from stoker.training.protocols import ScalesValues

FORMAT_VERSION = 1
_SCRIPTS = Path(__file__).with_name("scripts")

NEAR_TIE = 0.05  # A label may differ if its lead, or its distance from a threshold, is below this.
MAX_PIXEL_GAP = 4.0  # The mean difference of an image, in levels of 255.


def write_description(
    predictor: Predictor, inputs: dict[str, Any], width: Any, folder: Path
) -> None:
    """`inputs` are the tensors of one batch, and `width` is the shape of one sample's outputs."""
    trained, facts = predictor.trained, predictor.trained.facts
    is_named = width == (len(trained.names),)
    description: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "targets": trained.kind if is_named else "values",
        "names": trained.names if is_named else [],
        "tta": predictor.stored.tta,
    }
    if trained.kind == "tags":
        description["thresholds"] = predictor.thresholds.tolist()
    if isinstance(predictor.module, ScalesValues) and trained.kind == "values":
        description |= {name: facts[name] for name in ("value_mean", "value_std")}
    script, settings = predictor.reader().splits["test"].inputs.for_export(inputs)
    description[script] = settings
    if columns := trained.preprocessing.get("features"):
        description["features"] = {"columns": columns, "gap": GAP.pattern}
        copy_script("features.py", folder / "features.py")
    if "tokenizer" in facts:
        write_text(folder / "tokenizer.json", whole_tokenizer(facts["tokenizer"]).to_str())
    write_text(folder / "model.json", json.dumps(description, indent=2) + "\n")
    copy_script(f"{script}.py", folder / "preprocess.py")


def copy_script(name: str, path: Path) -> None:
    """Write one of `scripts` to a path."""
    write_text(path, (_SCRIPTS / name).read_text("utf-8"))


def whole_tokenizer(tokenizer: Any) -> Any:
    """A `tokenizers.Tokenizer` that also cuts and pads as the run's batches did."""
    if not hasattr(tokenizer.backend, "enable_padding"):
        raise UserError(
            f"The tokenizer of {tokenizer.name} exists only as Python code of transformers, so it "
            "cannot be exported. Predict with stoker.load, or choose another model.name."
        )
    backend = type(tokenizer.backend).from_str(tokenizer.definition)
    backend.enable_truncation(tokenizer.max_length)
    token = backend.id_to_token(tokenizer.pad_id)
    backend.enable_padding(direction=tokenizer.pad_side, pad_id=tokenizer.pad_id, pad_token=token)
    return backend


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


def scripts_in(folder: Path) -> tuple[Any, Any]:
    """As modules: the exported script that makes batches and, if there is one, `predict.py`."""
    scripts: dict[str, Any] = {}
    with ExitStack() as imported:
        for name in ("preprocess", "features", "predict"):
            if (path := folder / f"{name}.py").exists():
                scripts[name] = SimpleNamespace(**runpy.run_path(str(path)))
                imported.enter_context(imported_as(name, scripts[name]))
    return scripts.get("features", scripts["preprocess"]), scripts.get("predict")


def as_file(sample: Any) -> Any:
    """An image as a user of the scripts would have it."""
    if isinstance(sample, dict):
        return sample | {"input": as_file(sample["input"])}
    file = io.BytesIO(sample if isinstance(sample, bytes) else b"")
    if not isinstance(sample, bytes):  # From a store of pixels.
        Image.fromarray(sample).save(file, "PNG")
    return file


def check_pixels(ours: np.ndarray, theirs: np.ndarray, std: list[float]) -> None:
    """An untrained or very sure model would hide a wrong crop, so the images are compared too."""
    gap = np.inf
    if ours.shape == theirs.shape:
        gap = (255 * np.abs(ours - theirs).mean(axis=(2, 3)) * std).mean()
    if gap > MAX_PIXEL_GAP:
        raise UserError(
            f"preprocess.py cannot repeat the run's augment.val: the images differ by {gap:.3g} "
            "levels of 255. It knows a resize and a centre crop, so predict with stoker.load."
        )


def compare(expected: np.ndarray, found: np.ndarray, description: dict[str, Any]) -> dict[str, Any]:
    """The `export` part of `result.json`. Labels that differ beyond a near tie are an error."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        raise UserError(
            f"The exported model gives the shape {found.shape} where task=predict gives "
            f"{expected.shape}, or numbers that are not finite. Predict with stoker.load instead."
        )
    gaps = np.abs(found.astype(float) - expected)
    if description["targets"] == "classes":
        chosen = np.take_along_axis(expected, found.argmax(axis=1)[:, None], axis=1)[:, 0]
        margins = expected.max(axis=1) - chosen
    elif description["targets"] == "tags":
        cuts = np.array(description["thresholds"], np.float32)
        margins = (np.abs(expected - cuts) * ((found >= cuts) != (expected >= cuts))).max(axis=1)
    else:  # A value has no label, so its difference counts in standard deviations.
        spread = description.get("value_std") or max(expected.std(), 1e-3 * np.abs(expected).max())
        margins = (gaps / np.maximum(spread, 1e-12)).reshape(len(gaps), -1).max(axis=1)
        margins = np.where(margins > NEAR_TIE, margins, 0)
    if wrong := int((margins > NEAR_TIE).sum()):
        raise UserError(
            f"The exported model disagrees with task=predict on {wrong} of {len(margins)} samples, "
            f"by up to {gaps.max():.3g}, so nothing is kept. A hook of your own may change the "
            "inputs, which an export cannot repeat. Predict with stoker.load instead."
        )
    return {
        "samples": len(margins),
        "largest_difference": float(gaps.max()),
        "near_ties_changed": int((margins > 0).sum()),
    }
