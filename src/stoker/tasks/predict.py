"""`task=predict`, and the predictor that `stoker.load` returns."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig

from stoker.console import log, progress_bar, say
from stoker.datamodules.unseen import UnseenData
from stoker.errors import UserError
from stoker.loading.batch import to_device
from stoker.models.batches import outputs_of
from stoker.reports.tables import write_csv
from stoker.tasks.inputs import given_input, read_input
from stoker.tasks.parts import describe
from stoker.tasks.stored import StoredRun, named_checkpoint
from stoker.training.devices import device_count, first_device
from stoker.training.precision import full_precision


class Predictions(NamedTuple):
    labels: list[str]
    scores: list[float]  # The probability of each of those labels.


class Predictor:
    """Takes image paths, texts, pairs of texts or an array: whatever the model was trained on."""

    def __init__(self, stored: StoredRun, cfg: DictConfig) -> None:
        stored.allowed |= set(cfg.allow_targets)
        self.stored, self.cfg, self.classes = stored, cfg, stored.classes
        self.device = first_device(cfg.trainer.accelerator, cfg.trainer.devices)
        self.network = stored.network().float().to(self.device).eval()

    def __call__(self, inputs: Any) -> Predictions:
        if not self.classes:
            raise UserError("This model gives numbers, not labels. Call its `outputs` method.")
        if hasattr(inputs, "__len__") and not isinstance(inputs, str) and not len(inputs):
            return Predictions([], [])
        return self.labels_of(given_input(self.stored, self.cfg, inputs))

    def outputs(self, inputs: Any) -> np.ndarray:
        """A row for each input: the probability of each of `classes`, or a regressor's numbers."""
        return self.outputs_for(given_input(self.stored, self.cfg, inputs))

    def outputs_for(self, data: UnseenData) -> np.ndarray:
        rows, values = map(np.concatenate, zip(*self._batches(data), strict=True))
        return values[np.argsort(rows)]

    def labels_of(self, data: UnseenData) -> Predictions:
        count = data.summary.counts["test"]
        labels, scores = np.zeros(count, np.int64), np.zeros(count, np.float32)
        for rows, values in self._batches(data):
            labels[rows], scores[rows] = values.argmax(axis=1), values.max(axis=1)
        return Predictions([self.classes[label] for label in labels], scores.tolist())

    def _batches(self, data: UnseenData) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Texts come sorted by length, so each batch's values come with their rows."""
        loader = data.loaders["test"]
        # The loader's threads pin memory for whichever GPU is the current one.
        current = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        with current, closing(data), progress_bar("predicting", len(loader), unit="batch") as bar:
            for batch in loader:
                with torch.inference_mode(), full_precision(self.device):
                    prepared = data.prepare_batch(to_device(batch, self.device), train=False)
                    values = outputs_of(self.network, prepared).reshape(len(batch["index"]), -1)
                    values = values.softmax(dim=1) if self.classes else values
                yield batch["index"].numpy().copy(), values.cpu().numpy()
                bar.update()


def predict(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    predictor = Predictor(named_checkpoint(cfg), cfg)
    if not cfg.input:
        raise UserError("Say what to predict on, with input=PATH: a file, a folder or a table.")
    if device_count(cfg.trainer.accelerator, cfg.trainer.devices) > 1:
        log.warning(f"task=predict runs in one process, so it uses only {predictor.device}.")
    data = read_input(predictor.stored, cfg, cfg.input, labelled=False)
    count, path = data.summary.counts["test"], run_dir / "predictions.csv"
    if predictor.classes:
        header, rows = ["label", "score"], zip(*predictor.labels_of(data), strict=True)
    else:
        values = predictor.outputs_for(data)
        header, rows = [f"output_{n}" for n in range(values.shape[1])], values.tolist()
    named = ([data.sample_name("test", row), *cells] for row, cells in enumerate(rows))
    write_csv(path, ["input", *header], named)
    skipped = f"; {data.summary.skipped:,} skipped" * bool(data.summary.skipped)
    say("saved", f"{path}: {count:,} predictions by {predictor.stored.path}{skipped}")
    return describe(data, run_dir) | {
        "checkpoint": str(predictor.stored.path),
        "predictions": str(path),
    }
