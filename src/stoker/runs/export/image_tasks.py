"""Export a model that predicts masks, boxes or embeddings, and check it against the checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from stoker.core.errors import UserError
from stoker.runs.export import formats
from stoker.runs.predictor import Predictor
from stoker.training.protocols import ImageTask

# The outputs are large, so fewer samples are checked than for a classifier.
CHECKED = 8
# The exported model must reproduce this fraction of the checkpoint's pixels or confident boxes.
AGREEMENT = 0.95
CONFIDENT = 0.3
# The largest allowed difference between two embeddings, or between two scores.
TOLERANCE = 0.01


class _Traced(nn.Module):
    def __init__(self, module: nn.Module, outputs: Callable[..., dict[str, torch.Tensor]]) -> None:
        super().__init__()
        self.module, self.outputs = module, outputs

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs(*inputs).values())


def export(
    predictor: Predictor, task: ImageTask, samples: list[Any], folder: Path, is_onnx: bool
) -> dict[str, Any]:
    """Write the model and its scripts into `folder`, and return the figures of the check.

    The preprocessing script is checked against the loader. The model is then checked on the
    loader's pixels, because a difference of one pixel value can change which of two boxes is kept.
    """
    samples = samples[:: -(-len(samples) // CHECKED)]
    batches = (predictor.reader().prepare_batch(b, False) for b in predictor.batches_of(samples))
    images = torch.cat([batch["image"] for batch in batches])
    about = {"targets": task.targets, "names": predictor.classes, **task.settings}
    description = formats.write_description(predictor, {"image": images}, about, folder)
    if task.targets != "embeddings" and not description["images"]["squash"]:
        raise UserError(
            f"Only a model that sees the whole image can be exported with its {task.targets}, and "
            "this run's augment.val crops or pads. Predict with stoker.load instead."
        )
    with torch.no_grad():
        expected = task.outputs(images)
    if is_onnx:
        model = _Traced(predictor.module, task.outputs)
        formats.write_onnx(model, {"image": images}, folder, [*expected])
        formats.copy_script("image_tasks.py", folder / "predict.py")
    else:
        formats.write_safetensors(predictor.network, folder)
    preprocess, script = formats.scripts_in(folder)
    files = [*map(formats.as_file, samples)]
    formats.check_pixels(
        images.numpy(), preprocess.batch(files)["image"], description["images"]["std"]
    )

    if script:
        found = script.outputs(images.numpy())
        own = ({name: each[at] for name, each in found.items()} for at in range(len(files)))
        answers = map(script.answer, own, map(preprocess.size_of, files))
        agreement = np.mean([*map(_agreement, predictor(samples), answers)])
    else:
        predictor.network.load_state_dict(load_file(folder / "model.safetensors"))
        with torch.no_grad():
            found = {name: each.numpy() for name, each in task.outputs(images).items()}
        agreement = np.mean([np.allclose(found[name], expected[name]) for name in found])
    gap = max(float(np.abs(found[name] - each.numpy()).max()) for name, each in expected.items())
    if not np.isfinite(gap) or agreement < AGREEMENT:
        raise UserError(
            f"The exported model agrees with task=predict on only {agreement:.0%} of the "
            f"{task.targets}, so nothing is kept. Predict with stoker.load instead."
        )
    return {"samples": len(samples), "largest_difference": gap, "agreement": float(agreement)}


def _agreement(expected: Any, found: dict[str, Any]) -> float:
    """Return the fraction of one image's prediction that the exported script reproduces."""
    if "mask" in found:
        return float(np.mean(expected == found["mask"]))
    if "embedding" in found:
        return float(np.abs(expected - found["embedding"]).max() < TOLERANCE)
    # An undertrained model has no confident boxes, so its best score is compared too.
    matches = [
        abs(max(expected["scores"], default=0) - max(found["scores"], default=0)) < TOLERANCE
    ]
    for at in np.flatnonzero(expected["scores"] > CONFIDENT):
        is_near = np.abs(found["boxes"] - expected["boxes"][at]).max(axis=1) < 1
        matches.append(expected["labels"][at] in np.array(found["labels"])[is_near])
    return float(np.mean(matches))
