"""Lightning's early stopping, made to hold across a resume."""

import math
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from stoker.console import say
from stoker.errors import UserError


class EarlyStop(EarlyStopping):
    """`callbacks=early_stopping`: stops once `metric` has not improved `patience` times."""

    def __init__(
        self,
        metric: str,
        mode: Literal["min", "max"],
        patience: Annotated[int, Ge(1)] = 3,
        min_delta: Annotated[float, Ge(0)] = 0.0,
    ) -> None:
        super().__init__(metric, min_delta, patience, mode=mode)
        self._restarted: dict[str, Any] = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A resumed run may be given more patience than it had."""
        super().load_state_dict(state_dict | {"patience": self.patience} | self._restarted)

    def restart_from(self, metrics: dict[str, float]) -> None:
        """Called before a resume if validation has changed, so that no old score is to beat."""
        if self.monitor in metrics:
            self._restarted = {"best_score": torch.tensor(metrics[self.monitor]), "wait_count": 0}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validates = trainer.enable_validation and any(trainer.num_val_batches)
        if not validates and not self.monitor.startswith("train"):
            raise UserError(
                "Early stopping needs validation, and this run has none. Give it a validation "
                "split, or pass callbacks=[]."
            )
        trainer.should_stop |= self.wait_count >= self.patience  # It had stopped before the resume.

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_score(trainer):
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_score(trainer):
            super().on_train_epoch_end(trainer, pl_module)

    def _has_score(self, trainer: Trainer) -> bool:
        """One that does not exist is no cause to stop. Lightning reports one that is not logged."""
        return not math.isnan(trainer.callback_metrics.get(self.monitor, 0))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.wait_count >= self.patience:
            say(
                "stopped", f"early: {self.monitor} did not improve in {self.wait_count} validations"
            )
