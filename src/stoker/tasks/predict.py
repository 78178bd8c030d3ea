"""`task=predict`: write what a checkpoint's module predicts for each sample."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from omegaconf import DictConfig

from stoker.console import log, say
from stoker.errors import UserError
from stoker.reports.left_out import write_left_out
from stoker.reports.predictions import PredictionTable
from stoker.runs import parts
from stoker.runs.predictor import Predictions, Predictor, predicting_trainer
from stoker.runs.stored import StoredRun, named_checkpoint
from stoker.runs.unseen import has_dataloader, own_data, read_input
from stoker.training.devices import device_count
from stoker.training.trainer import quiet_lightning

__all__ = ["Predictions", "Predictor", "predict"]


@quiet_lightning()
def predict(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Predict on `input`, or on what an ordinary data module gives."""
    stored = named_checkpoint(cfg)
    trainer = predicting_trainer(stored, cfg)
    data, split = _data(stored, cfg, trainer)
    predictor = Predictor(stored, cfg, trainer)
    if device_count(cfg.trainer.accelerator, cfg.trainer.devices) > 1:
        log.warning(f"task=predict runs in one process, so it uses only {predictor.device}.")

    with ExitStack() as files:
        table = PredictionTable(run_dir / "predictions.csv", files)
        for rows, outputs in predictor.batches(data, split):
            if predictor.has_scores(outputs):
                labels, scores = predictor.labels_of(outputs)
                del outputs["scores"]
                outputs = {"label": labels, "score": scores, **outputs}
            table.add(rows, outputs)
    table.write(data.input_rows(split))
    write_left_out(data.left_out, run_dir)
    skipped = f"; {table.skipped:,} skipped" if table.skipped else ""
    say("saved", f"{table.path}: {table.count:,} predictions by {stored.path}{skipped}")
    return parts.describe(data, run_dir) | {
        "checkpoint": str(stored.path),
        "predictions": str(table.path),
    }


def _data(stored: StoredRun, cfg: DictConfig, trainer: Trainer) -> tuple[Any, str]:
    if cfg.input:
        return read_input(stored, cfg, cfg.input, labelled=False), "test"
    if stored.run["is_plain_data"] or parts.is_plain_data(cfg):
        split = "predict" if has_dataloader(stored, cfg, "predict") else "test"
        data = own_data(stored, cfg, trainer, split)
        if data.dataloaders(split):
            return data, split
        raise UserError(f"{data.summary.name} has no predict_dataloader. Give it one.")
    if not stored.preprocessing:  # The run had a Dataset of the user's own.
        data = own_data(stored, cfg, trainer, "predict")
        if "test" in data.loaders:
            return data, "test"
    raise UserError("Say what to predict on, with input=PATH: a file, a folder or a table.")
