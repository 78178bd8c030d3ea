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
from stoker.core.hub import first_line, hugging_face_model_in
from stoker.core.patches import imported_as
from stoker.core.paths import write_text
from stoker.images.crops import Size, sides_of
from stoker.runs.predictor import Predictor
from stoker.samples.labels import GAP
from stoker.training.finetune import last_layer
from stoker.training.protocols import ScalesValues

FORMAT_VERSION = 1
_SCRIPTS = Path(__file__).with_name("scripts")

# An exported model may predict a different label if the label's lead, or its distance from the
# threshold, is below this margin.
NEAR_TIE = 0.05
# The largest allowed mean difference between pixel values, on a scale of 0 to 255.
MAX_PIXEL_GAP = 4.0


def describe_targets(predictor: Predictor, width: tuple[int, ...]) -> dict[str, Any]:
    """Return the meaning of a classifier's or regressor's outputs, whose shape is `width`."""
    trained = predictor.trained
    is_named = width == (len(trained.names),)
    about: dict[str, Any] = {
        "targets": trained.kind if is_named else "values",
        "names": trained.names if is_named else [],
        "tta": predictor.stored.tta,
    }
    if trained.kind == "tags":
        about["thresholds"] = predictor.thresholds.tolist()
    if isinstance(predictor.module, ScalesValues) and trained.kind == "values":
        about |= {name: trained.facts[name] for name in ("value_mean", "value_std")}
    return about


def write_description(
    predictor: Predictor, inputs: dict[str, torch.Tensor], about: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Write `model.json`, the preprocessing scripts and, for a text model, `tokenizer.json`.

    `inputs` are the tensors of one batch, and `about` describes the outputs. The function returns
    the contents of `model.json`.
    """
    trained, facts = predictor.trained, predictor.trained.facts
    description = {"format_version": FORMAT_VERSION, **about}
    script, settings = predictor.reader().splits["test"].inputs.for_export(inputs)
    description[script] = settings
    if columns := trained.preprocessing.get("features"):
        description["features"] = {"columns": columns, "gap": GAP.pattern}
        copy_script("features.py", folder / "features.py")
    if "tokenizer" in facts:
        write_text(folder / "tokenizer.json", whole_tokenizer(facts["tokenizer"]).to_str())
    write_text(folder / "model.json", json.dumps(description, indent=2) + "\n")
    copy_script(f"{script}.py", folder / "preprocess.py")
    return description


def copy_script(name: str, path: Path) -> None:
    """Copy a file from the `scripts` folder to `path`."""
    write_text(path, (_SCRIPTS / name).read_text("utf-8"))


def whole_tokenizer(tokenizer: Any) -> Any:
    """Return a `tokenizers.Tokenizer` that also truncates and pads as in training."""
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
    """The model to export, which returns the same outputs as `task=predict`.

    Those are probabilities, or regression values in their original units.
    """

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


def write_onnx(
    model: nn.Module, inputs: dict[str, torch.Tensor], folder: Path, output_names: list[str]
) -> None:
    """Write `model.onnx`, with a dynamic batch size and, for text, a dynamic sequence length."""
    free = {0: "batch", 1: "length"} if "input_ids" in inputs else {0: "batch"}
    shapes = [{0: "batch"} if name == "features" else free for name in inputs]
    # The exporter treats a dimension of size 1 as fixed, so the examples are repeated.
    examples = [torch.cat([tensor[:2]] * 2).contiguous() for tensor in inputs.values()]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                model.eval(),
                (examples,),
                input_names=list(inputs),
                output_names=output_names,
                dynamic_shapes=(shapes,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        log.debug("The exporter failed.", exc_info=error)
        cause = first_line(error.__cause__ or error)
        raise UserError(
            f"torch cannot turn this model into ONNX: {cause}\nThe whole error is in run.log. "
            "task.format=safetensors writes the weights instead."
        ) from error
    for node in program.model.graph.all_nodes():
        # The metadata contains tracebacks, which reveal local file paths.
        node.metadata_props.clear()
    program.save(folder / "model.onnx")


def write_safetensors(network: nn.Module, folder: Path) -> None:
    """Write the network's weights and buffers to `model.safetensors`, named as in `state_dict`."""
    from safetensors.torch import save_file

    tensors = {k: v for k, v in network.state_dict().items() if torch.is_tensor(v)}
    separate = {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()}
    save_file(separate, folder / "model.safetensors")


def write_huggingface(predictor: Predictor, description: dict[str, Any], folder: Path) -> None:
    """Save a transformers network with its labels and its tokenizer or image processor.

    This does nothing for any other network, or for a model that also takes feature columns.
    """
    if (original := hugging_face_model_in(predictor.network)) is None or "features" in description:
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
    """Fold the targets' mean and standard deviation into the last layer.

    The Hugging Face model has no LightningModule to convert its outputs to the original units.
    """
    mean, std = (layer.weight.new_tensor(description[n]) for n in ("value_mean", "value_std"))
    if layer.bias is None:
        log.warning("The Hugging Face model gives standardised values. model.json has the scales.")
        return
    layer.weight.data *= std[:, None]
    layer.bias.data = layer.bias.data * std + mean


@torch.no_grad()
def _for_size(model: Any, size: Size) -> Any:
    """Return a ViT with its position embeddings interpolated to the training image size.

    If that is not needed or not possible, the model is returned unchanged.
    """
    image = torch.rand(1, getattr(model.config, "num_channels", 3), *sides_of(size))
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
                weights[name] = part.interpolate_pos_encoding(tokens, *sides_of(size)).reshape(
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

    # This processor only resizes, crops and normalises.
    from transformers import BitImageProcessor

    height, width = sides_of(images["size"])
    # No processor scales an image so that it covers a rectangle.
    if height != width and not images["squash"]:
        return None
    rows, columns = (int(side / images["share"] + 1e-6) for side in (height, width))
    return BitImageProcessor(
        size={"height": rows, "width": columns} if images["squash"] else {"shortest_edge": rows},
        resample=Image.Resampling[images["interpolation"].upper()],
        crop_size={"height": height, "width": width},
        image_mean=images["mean"],
        image_std=images["std"],
    )


def scripts_in(folder: Path) -> tuple[SimpleNamespace, SimpleNamespace | None]:
    """Load the exported preprocessing script and `predict.py`, which is None if it is absent."""
    scripts: dict[str, SimpleNamespace] = {}
    with ExitStack() as imported:
        for name in ("preprocess", "features", "predict"):
            if (path := folder / f"{name}.py").exists():
                scripts[name] = SimpleNamespace(**runpy.run_path(str(path)))
                imported.enter_context(imported_as(name, scripts[name]))
    return scripts.get("features", scripts["preprocess"]), scripts.get("predict")


def as_file(sample: Any) -> Any:
    """Convert an image sample to an open file, as a user of the exported scripts would pass it."""
    if isinstance(sample, dict):
        return sample | {"input": as_file(sample["input"])}
    file = io.BytesIO(sample if isinstance(sample, bytes) else b"")
    if not isinstance(sample, bytes):
        # The sample comes from a store of decoded pixels, so it has to be encoded.
        Image.fromarray(sample).save(file, "PNG")
    return file


def check_pixels(ours: np.ndarray, theirs: np.ndarray, std: list[float]) -> None:
    """Raise a `UserError` if the exported preprocessing produces different images.

    Comparing outputs is not enough, because an untrained or very confident model would hide a wrong
    crop.
    """
    gap = np.inf
    if ours.shape == theirs.shape:
        gap = (255 * np.abs(ours - theirs).mean(axis=(2, 3)) * std).mean()
    if gap > MAX_PIXEL_GAP:
        raise UserError(
            f"preprocess.py cannot repeat the run's augment.val: the images differ by {gap:.3g} "
            "levels of 255. The script supports only a resize and a centre crop. Predict with "
            "stoker.load instead."
        )


def compare(expected: np.ndarray, found: np.ndarray, description: dict[str, Any]) -> dict[str, Any]:
    """Compare the exported model's outputs with `expected`, and return figures for `result.json`.

    Raises a `UserError` if a label differs, unless it was a near tie.
    """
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
    else:
        # Regression has no labels, so differences are measured in standard deviations.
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
