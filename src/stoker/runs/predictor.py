"""A checkpoint's module, ready to predict. `stoker.load` returns one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from stoker.console import log, progress_bar
from stoker.errors import UserError
from stoker.loading.batch import Batch
from stoker.runs import parts
from stoker.runs.stored import NotAllowed, StoredRun
from stoker.runs.unseen import data_for_input
from stoker.training.batches import call_step, outputs_of
from stoker.training.devices import first_device
from stoker.training.precision import full_precision
from stoker.training.trainer import one_device_trainer, quiet_lightning

Outputs = dict[str, Any]  # By name, an array or a list with one entry a sample.


class Predictions(NamedTuple):
    """The likeliest class of each input, and its probability."""

    labels: list[str]
    scores: list[float]


class Predictor:
    """Takes image paths, texts, pairs of texts or an array: whatever the model was trained on."""

    def __init__(self, stored: StoredRun, cfg: DictConfig, trainer: Trainer | None = None) -> None:
        stored.allowed |= set(cfg.allow_targets)
        self.stored, self.cfg, self.classes = stored, cfg, stored.classes
        self.device = first_device(cfg.trainer.accelerator, cfg.trainer.devices)
        self.trainer = trainer or predicting_trainer(stored, cfg)
        self.module = module = self.trainer.lightning_module
        module.setup("predict")
        module.configure_model()
        if stored.network_path is not None and type(module) is _NetworkOnly:
            module.network.load_state_dict(stored.weights(f"{stored.network_path}."))
        else:
            stored.restore(module)
        module.float().to(self.device).eval()
        path = "network" if type(module) is _NetworkOnly else stored.network_path
        self.network = module if path is None else module.get_submodule(path)

    def __call__(self, inputs: Any) -> Predictions:
        if hasattr(inputs, "__len__") and not isinstance(inputs, str) and not len(inputs):
            return Predictions([], [])
        found: dict[int, tuple[str, float]] = {}
        for rows, outputs in self.batches(self._served(inputs)):
            if not self.has_scores(outputs):
                raise UserError("This model gives numbers, not labels. Call its `outputs` method.")
            found.update(zip(rows, zip(*self.labels_of(outputs), strict=True), strict=True))
        labels, scores = zip(*(found[row] for row in sorted(found)), strict=True)
        return Predictions(list(labels), list(scores))

    def outputs(self, inputs: Any) -> np.ndarray:
        """A row for each input: each class's probability, or else the module's first output."""
        found: dict[int, Any] = {}
        for rows, outputs in self.batches(self._served(inputs)):
            values = outputs["scores"] if "scores" in outputs else next(iter(outputs.values()))
            found.update(zip(rows, values, strict=True))
        return np.stack([found[row] for row in sorted(found)])

    def has_scores(self, outputs: Outputs) -> bool:
        """Whether `outputs` holds a score for each class."""
        shape = getattr(outputs.get("scores"), "shape", ())
        return bool(self.classes) and shape[1:] == (len(self.classes),)

    def labels_of(self, outputs: Outputs) -> Predictions:
        """The best of each sample's scores."""
        scores = outputs["scores"]
        labels = [self.classes[label] for label in scores.argmax(axis=1)]
        return Predictions(labels, scores.max(axis=1).tolist())

    def batches(self, data: Any, split: str = "test") -> Iterator[tuple[list[int], Outputs]]:
        """Each batch's outputs, after the rows that they are for. Texts come sorted by length."""
        module, done = self.module, 0
        parts.feed(module, data)
        data.datamodule.trainer, self.trainer.datamodule = self.trainer, data.datamodule  # type: ignore[attr-defined]
        loaders = data.dataloaders(split)
        # The loader's threads pin memory for whichever GPU is the current one.
        current = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        module.on_predict_start()
        module.on_predict_epoch_start()
        with (
            current,
            closing(data),
            progress_bar("predicting", _length(loaders), unit="batch") as bar,
        ):
            for number, loader in enumerate(loaders):
                for index, batch in enumerate(loader):
                    rows = batch["index"].tolist() if isinstance(batch, Batch) else None
                    outputs = self._step(data, batch, index, number if len(loaders) > 1 else None)
                    rows = rows or list(range(done, done + _count(outputs)))
                    done += _count(outputs, len(rows))
                    yield rows, outputs
                    bar.update()
        module.on_predict_epoch_end()
        module.on_predict_end()

    def _served(self, items: Any) -> Any:
        data = data_for_input(self.stored, self.cfg)
        items = [items] if isinstance(items, str | os.PathLike) else items
        data.setup_from_memory(items, self.stored.trained())
        return data

    def _step(self, data: Any, batch: Any, index: int, loader: int | None) -> Outputs:
        def hook(name: str) -> Any:
            owner = data.datamodule if is_overridden(name, data.datamodule) else self.module
            return getattr(owner, name)

        with torch.inference_mode(), full_precision(self.device):
            batch = hook("on_before_batch_transfer")(batch, loader or 0)
            batch = hook("transfer_batch_to_device")(batch, self.device, loader or 0)
            batch = hook("on_after_batch_transfer")(batch, loader or 0)
            if is_overridden("predict_step", self.module):
                output = call_step(self.module.predict_step, batch, index, loader)
            else:
                output = self._default_step(batch)
        return self._named(output)

    def _default_step(self, batch: Any) -> Any:
        """A module's `forward` may give anything. The run's network gives logits for classes."""
        output = outputs_of(self.network, batch)
        if self.network is self.module or not isinstance(output, torch.Tensor):
            return output
        if not self.classes:
            return output.reshape(len(output), -1)
        return output.softmax(dim=1) if output.shape[1:] == (len(self.classes),) else output

    def _named(self, output: Any) -> Outputs:
        if isinstance(output, tuple):
            names = getattr(output, "_fields", [f"output{n}" for n in range(len(output))])
            output = dict(zip(names, output, strict=True))
        if isinstance(output, Mapping):
            return {str(k): _on_host(v) for k, v in output.items() if k != "index"}
        if output is None:
            return {}
        values = _on_host(output)
        are_scores = self.has_scores({"scores": values}) and _are_probabilities(values)
        return {"scores" if are_scores else "output": values}


class _NetworkOnly(LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network


def predicting_trainer(stored: StoredRun, cfg: DictConfig) -> Trainer:
    """A Trainer that holds the checkpoint's module, for hooks that look at `self.trainer`."""
    stored.allowed |= set(cfg.allow_targets)
    try:
        module = stored.module()
    except NotAllowed as error:
        if not stored.run["network_suffices"]:
            raise
        module = _NetworkOnly(stored.network())
        log.warning(f"Predicting with the network alone, without its module. {error}")
    with quiet_lightning():
        trainer = one_device_trainer(parts.trainer_options(cfg) | {"precision": "32-true"})
    trainer.strategy.connect(module)
    module.trainer, trainer.predicting = trainer, True
    return trainer


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy().copy()
    return [_on_host(item) for item in value] if isinstance(value, list | tuple) else value


def _are_probabilities(values: np.ndarray) -> bool:
    return (
        values.dtype.kind == "f" and values.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3)
    )


def _count(outputs: Outputs, expected: int | None = None) -> int:
    """The number of samples, on which all the outputs must agree."""
    for name, values in outputs.items():
        has_length = isinstance(values, list) or np.ndim(values) > 0
        count = len(values) if has_length else None
        expected = count if expected is None else expected
        if count is None or count != expected:
            raise UserError(
                f"The `{name}` that predict_step returns does not have one entry for each sample "
                "of the batch. Return tensors or lists that do, alone or in a dict or a tuple."
            )
    return expected or 0


def _length(loaders: list[Any]) -> int | None:
    try:
        return sum(map(len, loaders))
    except TypeError:
        return None
