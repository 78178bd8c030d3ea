"""`task=export`: write a model for use elsewhere, and check that it predicts the same."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from omegaconf import DictConfig

from stoker.core.console import say
from stoker.core.errors import UserError, library
from stoker.core.paths import rename
from stoker.runs.export import formats, image_tasks, text_models
from stoker.runs.export.formats import copy_script, write_description
from stoker.runs.predictor import Predictor, predicting_trainer
from stoker.runs.scoring_data import own_data, read_input
from stoker.runs.stored import StoredRun, named_checkpoint
from stoker.samples.features import Features
from stoker.samples.samples import Samples
from stoker.training.batches import inputs_of
from stoker.training.plain_data import Data
from stoker.training.protocols import ExportsImageTask
from stoker.training.trainer import quiet_lightning

CHECKED = 64


@quiet_lightning()
def run_export(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Export a checkpoint's model and preprocessing, for use without this project.

    This is `task=export`. The exported model is compared with `task=predict` on real samples. Its
    files appear in the run folder only if that check passes.

    Args:
        cfg: The run's config. `checkpoint` names the model, and `task.format` is "onnx" or
            "safetensors".
        run_dir: The run folder, which gets the exported files.

    Returns:
        The contents for `result.json`. The file names and the check's result are under "export".

    Example:
        >>> stoker.run("task=export", "checkpoint=runs/mine", "run_dir=exported")
    """
    cfg.trainer.accelerator, cfg.trainer.devices = "cpu", 1
    stored = named_checkpoint(cfg)
    trainer = predicting_trainer(stored, cfg)
    if text_models.is_text_model(stored, trainer.lightning_module):
        return _export_text_model(cfg, stored, trainer, run_dir)
    is_onnx = cfg.task.format == "onnx"
    for name in ("onnx", "onnxscript", "onnxruntime") if is_onnx else ():
        library(name, "export")
    samples = _real_samples(cfg, stored, trainer)
    predictor = Predictor(stored, cfg, trainer)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=run_dir) as name:
        draft = Path(name)
        if isinstance(module := predictor.module, ExportsImageTask):
            checked = image_tasks.export(predictor, module.for_export(), samples, draft, is_onnx)
        else:
            checked = _export_classifier(predictor, samples, draft, is_onnx)
        files = sorted(path.name for path in draft.iterdir())
        for file in files:
            rename(draft / file, run_dir / file)

    ties, script = checked.get("near_ties_changed"), "predict.py" if is_onnx else "preprocess.py"
    say(
        "checked",
        f"{checked['samples']} real samples through {script}: "
        f"the largest difference from task=predict is {checked['largest_difference']:.2g}"
        + (f", and {ties} near ties came out the other way" if ties else ""),
    )
    say("saved", f"{run_dir}: {', '.join(files)}")
    about = {"format": cfg.task.format, "files": files, **checked}
    return {"run_dir": str(run_dir), "checkpoint": str(stored.path), "export": about}


def _export_classifier(
    predictor: Predictor, samples: list[Any], folder: Path, is_onnx: bool
) -> dict[str, Any]:
    """Write a classifier or regressor into `folder`, and return the figures of the check."""
    expected, inputs = predictor.outputs(samples), _network_inputs(predictor, samples)
    about = formats.describe_targets(predictor, expected.shape[1:])
    description = write_description(predictor, inputs, about, folder)
    model = formats.WholeModel(predictor, list(inputs), predictor.reader().gives_pairs)
    if is_onnx:
        formats.write_onnx(model, inputs, folder, ["outputs"])
        copy_script("predict.py", folder / "predict.py")
    else:
        formats.write_safetensors(predictor.network, folder)
    found = _from_raw_files(folder, description, samples, inputs, predictor, model)
    checked = formats.compare(expected, found, description)
    formats.write_huggingface(predictor, description, folder)
    return checked


def _export_text_model(
    cfg: DictConfig, stored: StoredRun, trainer: Trainer, run_dir: Path
) -> dict[str, Any]:
    """Write a tagger, a language model or a chat model, which is always a Hugging Face folder."""
    with (
        _data_to_check(cfg, stored, trainer) as (data, split),
        tempfile.TemporaryDirectory(prefix=".draft-", dir=run_dir) as draft,
    ):
        checked = text_models.export(Predictor(stored, cfg, trainer), data, split, Path(draft))
        rename(Path(draft, "huggingface"), run_dir / "huggingface")
    say(
        "checked",
        f"{checked['samples']} real samples through transformers: "
        f"the largest difference from the checkpoint is {checked['largest_difference']:.2g}",
    )
    say("saved", str(run_dir / "huggingface"))
    about = {"format": "huggingface", "files": ["huggingface"], **checked}
    return {"run_dir": str(run_dir), "checkpoint": str(stored.path), "export": about}


@contextmanager
def _data_to_check(
    cfg: DictConfig, stored: StoredRun, trainer: Trainer
) -> Iterator[tuple[Data, str]]:
    """Open `input`, or else the run's own data, and yield it with the split to check on."""
    data = (
        read_input(stored, cfg, cfg.input) if cfg.input else own_data(stored, cfg, trainer, "fit")
    )
    with closing(data):
        yield data, next(split for split in ("val", "test", "train") if data.loaders_of(split))


def _real_samples(cfg: DictConfig, stored: StoredRun, trainer: Trainer) -> list[Any]:
    """Return a few raw samples from `input`, or else from the run's held-out data."""
    with _data_to_check(cfg, stored, trainer) as (data, split):
        if stored.preprocessing or cfg.input:
            rows = _rows_to_check(data, split)
            return [_as_given(data.splits[split], row) for row in rows]
        # Only a user's Dataset knows how to read its files, so the export starts from its tensors.
        inputs = inputs_of(data.prepare_batch(next(iter(data.loaders_of(split)[0])), False))
    if not torch.is_tensor(inputs):
        raise UserError("task=export needs a network that takes one tensor, or the built-in texts.")
    return list(inputs[:CHECKED].numpy())


def _as_given(samples: Samples, row: int) -> Any:
    if not isinstance(features := samples.fields.get("features"), Features):
        return samples.original(row)
    return {"input": samples.original(row), **features.original(features.source_rows(row))}


def _rows_to_check(data: Data, split: str) -> list[int]:
    count = data.summary.counts[split]
    return np.linspace(0, count - 1, min(count, CHECKED)).round().astype(int).tolist()


def _network_inputs(predictor: Predictor, samples: list[Any]) -> dict[str, torch.Tensor]:
    """Return the first batch of the samples, preprocessed for the network."""
    batch = predictor.reader().prepare_batch(next(predictor.batches_of(samples)), train=False)
    return {name: tensor for name, tensor in batch.items() if name not in ("label", "index")}


def _from_raw_files(
    folder: Path,
    description: dict[str, Any],
    samples: list[Any],
    inputs: dict[str, torch.Tensor],
    predictor: Predictor,
    model: formats.WholeModel,
) -> np.ndarray:
    """Run the exported files on the samples, as a user would, and return the outputs."""
    preprocess, script = formats.scripts_in(folder)
    files = samples
    if images := description.get("images"):
        files = [*map(formats.as_file, samples)]
        ours = inputs["image"].numpy()
        formats.check_pixels(ours, preprocess.batch(files[: len(ours)])["image"], images["std"])
    # A first batch of one sample checks that the batch size is dynamic.
    if script:
        return np.concatenate([script.outputs(part) for part in (files[:1], files[1:]) if part])
    from safetensors.torch import load_file

    predictor.network.load_state_dict(load_file(folder / "model.safetensors"))
    with torch.inference_mode():
        batches = (preprocess.batch([file]).values() for file in files)
        return np.concatenate(
            [model([*map(torch.from_numpy, tensors)]).numpy() for tensors in batches]
        )
