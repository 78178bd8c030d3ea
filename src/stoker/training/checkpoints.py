"""`best.ckpt` and `last.ckpt`, and what they hold beside the weights."""

from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from stoker.errors import UserError, did_you_mean

FORMAT_VERSION = 1


class BestCheckpoint(ModelCheckpoint):
    """Saves `best.ckpt` when the monitored metric improves, and keeps that moment's metrics."""

    def __init__(self, folder: Path, metric: str, mode: Literal["min", "max"]) -> None:
        super().__init__(
            folder,
            "best",
            monitor=metric,
            mode=mode,
            enable_version_counter=False,
            save_on_train_epoch_end=False,
        )
        self.metric = metric
        self.metrics: dict[str, float] = {}
        self.epoch: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = (
                True  # Without this, a run that ends in mid-epoch never validates.
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        # Training's epoch metrics are not computed yet: any that are here are the last epoch's.
        logged = {
            k: float(v) for k, v in trainer.callback_metrics.items() if not k.startswith("train")
        }
        if self.metric not in logged:
            raise UserError(
                f"monitor.metric={self.metric} is not logged in validation, which logs "
                f"{', '.join(logged) or 'nothing'}.{did_you_mean(self.metric, logged)}"
            )
        before = self.best_model_score
        super().on_validation_end(trainer, pl_module)
        if self.best_model_score is not before:
            self.metrics, self.epoch = logged, trainer.current_epoch + 1


def last_checkpoint(folder: Path) -> ModelCheckpoint:
    # `save_last` on the monitored callback would write only when the metric improves.
    return ModelCheckpoint(
        folder, "last", enable_version_counter=False, save_on_train_epoch_end=True
    )


class Provenance(Callback):
    """Adds plain values to every checkpoint, so that it can be used without its run folder."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["run"] = {"format_version": FORMAT_VERSION, **self.facts}
