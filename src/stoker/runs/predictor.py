"""The `Predictor` class that `stoker.load` returns, and its helpers."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig

from stoker.core.console import log, progress_bar
from stoker.core.errors import UserError
from stoker.core.parallel import in_parallel
from stoker.core.patches import attach_datamodule, attach_for_predicting
from stoker.reports.predictions import Predictions
from stoker.runs import build
from stoker.runs.scoring_data import read_input
from stoker.runs.stored import NotAllowed, StoredRun
from stoker.samples.batch import Batch, SampleFetcher
from stoker.samples.features import Features
from stoker.samples.field import Field
from stoker.samples.label_fields import unlabelled
from stoker.samples.samples import Samples
from stoker.training.batches import call_step, outputs_of, takes_pairs
from stoker.training.datamodule import DataModule
from stoker.training.devices import first_device, full_precision
from stoker.training.plain_data import Data
from stoker.training.protocols import AnswersInputs
from stoker.training.scores import predictions_of
from stoker.training.trainer import one_device_trainer, quiet_lightning

# Maps each output's name to an array or a list with one entry per sample.
Outputs = dict[str, Any]


class Answer(NamedTuple):
    """The predicted label of each input, and the probability of that label.

    For multi-label classification, each entry of `labels` and `scores` is a list.
    """

    labels: list[str] | list[list[str]]
    scores: list[float] | list[list[float]]


class Predictor:
    """A trained model that preprocesses raw inputs as in training and predicts on them.

    Create a predictor with `stoker.load`. It takes the kind of input that the model was trained on:
    images, texts, pairs of texts or an array.

    Several threads may share a predictor. They decode their inputs in parallel, and run the network
    one at a time.

    Args:
        stored: The opened checkpoint.
        cfg: The config, which sets the device and the batch size.
        trainer: A Trainer from `predicting_trainer`. By default, one is built.

    Attributes:
        classes: The class names, in the order of the columns of `outputs`.
        module: The LightningModule, in evaluation mode.
        network: The network inside `module`, or `module` itself if it was given no network.
        device: The device that the model is on.
        thresholds: The decision threshold of each label, for multi-label classification.

    Example:
        >>> predictor = stoker.load("runs/mine")
        >>> labels, scores = predictor(["a.jpg", "b.jpg"])
        >>> probabilities = predictor.outputs(["a.jpg", "b.jpg"])
    """

    def __init__(self, stored: StoredRun, cfg: DictConfig, trainer: Trainer | None = None) -> None:
        self.stored, self.cfg, self.classes = stored.follow(cfg), cfg, stored.classes
        self.trained, self.thresholds = stored.trained(), stored.thresholds()
        self.device = first_device(cfg.trainer.accelerator, cfg.trainer.devices)
        self.trainer = trainer or predicting_trainer(stored, cfg)
        self.module = module = self.trainer.lightning_module
        module.setup("predict")
        module.configure_model()
        if stored.network_path is not None and type(module) is _NetworkOnly:
            module.network.load_state_dict(stored.weights(f"{stored.network_path}."))
        else:
            stored.restore(module)
        self._precision = self.trainer.precision_plugin
        self._precision.convert_module(module.float().to(self.device).eval())
        path = "network" if type(module) is _NetworkOnly else stored.network_path
        self.network = module if path is None else module.get_submodule(path)
        self._lock = threading.RLock()
        self._reader: DataModule | None = None

    def __call__(self, inputs: Any) -> Any:
        """Predict the label of each input, or the result of a task recipe.

        Args:
            inputs: A list of images, texts or pairs of texts, or an array of samples. An image may
                be a path, encoded bytes, an open file, a PIL image, an array or a tensor.

        Returns:
            For a classifier, the named tuple `(labels, scores)`, each with one entry per input. For
            a task recipe, one result per input, such as a mask or boxes in the image's own pixels.

        Raises:
            UserError: If the model returns no class probabilities. For regression, use `outputs`.
        """
        is_empty = isinstance(inputs, list | tuple | np.ndarray) and not len(inputs)
        if isinstance(data := self.reader(), AnswersInputs):
            if is_empty:
                return []
            samples = self.samples_of(inputs)
            return data.answers(samples, by_sample(self._outputs_of(data, [self._load(samples)])))
        if is_empty:
            return Answer([], [])
        outputs = self._in_order(inputs)
        if not self.has_scores(outputs):
            raise UserError("This model gives numbers, not labels. Call its `outputs` method.")
        table = self.table_of(outputs["scores"])
        chosen = table.chosen()
        labels = [[self.classes[number] for number in numbers] for numbers in chosen]
        scores = [row[numbers].tolist() for row, numbers in zip(table.scores, chosen, strict=True)]
        if table.kind == "tags":
            return Answer(labels, scores)
        return Answer([label for [label] in labels], [score for [score] in scores])

    def outputs(self, inputs: Any) -> np.ndarray:
        """Return the model's outputs as an array with one row per input.

        A classifier returns the probability of each class or label. Any other model returns its
        first output, such as the values of a regression.

        Args:
            inputs: The same kinds of input as for calling the predictor.
        """
        return main_output(self._in_order(inputs))

    def has_scores(self, outputs: Outputs) -> bool:
        """Return True if `outputs` contains a score for each class."""
        shape = getattr(outputs.get("scores"), "shape", ())
        return bool(self.classes) and shape[1:] == (len(self.classes),)

    def table_of(self, scores: np.ndarray) -> Predictions:
        """Wrap class probabilities or regression values in a `Predictions` table."""
        model = self.trained
        return Predictions(model.kind, model.names, scores, self.thresholds, model.tag_separator)

    def batches(self, data: Data, split: str = "test") -> Iterator[tuple[list[int], Outputs]]:
        """Yield the sample indices and the outputs of each batch of a split.

        Texts are sorted by length, so the indices may be out of order.
        """
        self._attach(data)
        loaders = data.loaders_of(split)
        with closing(data), progress_bar("predicting", _length(loaders), unit="batch") as bar:
            for rows, outputs in self._outputs_of(data, loaders):
                yield rows, outputs
                bar.update()

    def reader(self) -> DataModule:
        """Return the data module that preprocesses inputs given in Python."""
        with self._lock:
            if self._reader is None:
                self._reader = read_input(self.stored, self.cfg, None)
                self._attach(self._reader)
            return self._reader

    def samples_of(self, items: Any) -> Samples:
        """Return inputs that are given in Python as samples, with training's preprocessing."""
        empty = self.reader().splits["test"]
        [(name, blank)] = empty.fields.items()
        others: dict[str, Field] = {}
        if encodings := self.trained.preprocessing.get("features"):
            items = items if isinstance(items, list | tuple) else [items]
            others["features"] = Features.of_items(items, encodings)
            items = [item["input"] for item in items]
        field, samples = blank.from_inputs(items), copy.copy(empty)
        samples.fields = {name: field, **others, "label": unlabelled(len(field))}
        return samples

    def batches_of(self, items: Any) -> Iterator[Batch]:
        """Return batches of inputs given in Python. Texts of similar length share a batch."""
        return self._load(self.samples_of(items))

    def _load(self, samples: Samples) -> Iterator[Batch]:
        context, fetcher = self.reader().context, SampleFetcher(samples.fields)
        lengths, size = samples.lengths() if len(samples) else None, context.loader.batch_size
        rows = np.arange(len(samples)) if lengths is None else np.argsort(lengths, kind="stable")
        steps = [rows[start : start + size] for start in range(0, len(rows), size)]
        if len(steps) < 2 or not fetcher.suits_threads:
            return (fetcher(step, 0) for step in steps)
        return in_parallel(
            lambda number: fetcher(steps[number], 0),
            len(steps),
            threads=context.host.cores,
            chunk=1,
            label="predicting",
        )

    def step(self, batch: Any, index: int = 0, loader: int | None = None) -> Any:
        """Run the module on a batch that is already preprocessed and on the device."""
        if is_overridden("predict_step", self.module):
            return call_step(self.module.predict_step, batch, index, loader)
        return self._default_step(batch)

    def _attach(self, data: Data) -> None:
        data.gives_pairs = takes_pairs(self.module)
        attach_datamodule(self.trainer, data.datamodule)

    def _in_order(self, items: Any) -> Outputs:
        return joined(self._outputs_of(self.reader(), [self.batches_of(items)]))

    def _outputs_of(self, data: Data, loaders: list[Any]) -> Iterator[tuple[list[int], Outputs]]:
        module, done = self.module, 0
        with self._lock:
            module.on_predict_start()
            module.on_predict_epoch_start()
        # The loader's threads pin memory for whichever GPU is the current one.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            for number, loader in enumerate(loaders):
                for index, batch in enumerate(loader):
                    rows = batch["index"].tolist() if isinstance(batch, Batch) else None
                    outputs = self._step(data, batch, index, number if len(loaders) > 1 else None)
                    rows = rows or list(range(done, done + _count(outputs)))
                    done += _count(outputs, len(rows))
                    yield rows, outputs
        with self._lock:
            module.on_predict_epoch_end()
            module.on_predict_end()

    def _step(self, data: Data, batch: Any, index: int, loader: int | None) -> Outputs:
        def hook(name: str) -> Any:
            owner = data.datamodule if is_overridden(name, data.datamodule) else self.module
            return getattr(owner, name)

        with self._lock, torch.inference_mode(), full_precision(self.device):
            batch = hook("on_before_batch_transfer")(batch, loader or 0)
            batch = hook("transfer_batch_to_device")(batch, self.device, loader or 0)
            batch = hook("on_after_batch_transfer")(batch, loader or 0)
            with self._precision.forward_context():
                return self._named(self.step(batch, index, loader))

    def _default_step(self, batch: Any) -> Any:
        """Predict for a module that has no `predict_step`.

        The logits of the run's network are converted to probabilities. The output of a module's
        `forward` may be anything, so it is returned unchanged.
        """
        output = outputs_of(self.network, batch)
        if self.network is self.module or not isinstance(output, torch.Tensor):
            return output
        if not self.classes:
            return output.reshape(len(output), -1)
        if output.shape[1:] != (len(self.classes),):
            return output
        return {"scores": predictions_of(self.trained.kind, output)}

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
    """Build the checkpoint's module and attach a Trainer, for hooks that use `self.trainer`."""
    try:
        module = stored.follow(cfg).module()
    except NotAllowed as error:
        if not stored.run["network_suffices"]:
            raise
        module = _NetworkOnly(stored.network())
        log.warning(f"Predicting with the network alone, without its module. {error}")
    options = build.trainer_options(cfg)
    # Predict in float32 by default, so that results do not depend on the device. An export is
    # always float32.
    is_export = cfg.task.get("_target_", "").endswith("run_export")
    if is_export or "trainer.precision" not in build.typed_keys(cfg):
        options["precision"] = "32-true"
    with quiet_lightning():
        trainer = one_device_trainer(options)
    attach_for_predicting(trainer, module)
    return trainer


def joined(batches: Iterable[tuple[list[int], Outputs]]) -> Outputs:
    """Concatenate the outputs of the batches, in the order of their sample indices."""
    listed = list(batches)
    order = np.argsort([row for rows, _ in listed for row in rows])
    whole: Outputs = {}
    for name, first in listed[0][1].items() if listed else ():
        parts = [outputs[name] for _, outputs in listed]
        if isinstance(first, np.ndarray):
            whole[name] = np.concatenate(parts)[order]
        else:
            items = [item for part in parts for item in part]
            whole[name] = [items[at] for at in order]
    return whole


def by_sample(batches: Iterable[tuple[list[int], Outputs]]) -> Iterator[tuple[int, Outputs]]:
    """Yield the index of each sample of the batches, with that sample's part of the outputs."""
    for rows, outputs in batches:
        for place, row in enumerate(rows):
            yield row, {name: values[place] for name, values in outputs.items()}


def main_output(outputs: Outputs) -> np.ndarray:
    """Return the `scores` output if there is one, and otherwise the first output."""
    if not outputs:
        raise UserError("There is nothing to return: no input was given, or the module gives none.")
    return np.asarray(outputs["scores"] if "scores" in outputs else next(iter(outputs.values())))


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (
            (value.float() if value.dtype in (torch.bfloat16, torch.half) else value)
            .cpu()
            .numpy()
            .copy()
        )
    return [_on_host(item) for item in value] if isinstance(value, list | tuple) else value


def _are_probabilities(values: np.ndarray) -> bool:
    return (
        values.dtype.kind == "f" and values.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3)
    )


def _count(outputs: Outputs, expected: int | None = None) -> int:
    """Return the number of samples in a batch's outputs, and check that all outputs agree."""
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
