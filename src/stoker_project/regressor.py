"""A second LightningModule, short enough to copy as the start of your own."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torchmetrics import MeanAbsoluteError

from stoker import outputs_of, targets_of
from stoker.training import full_precision, loss_without_gaps


class Regressor(LightningModule):
    """A module that trains `network` to predict numbers for each sample (`module=regressor`)."""

    # This tells the run to read the labels as numbers, and to write the reports for regression.
    target_kind = "values"

    def __init__(
        self,
        network: nn.Module,
        optim: Callable[[nn.Module, int], OptimizerLRSchedulerConfig],
        loss: nn.Module,
    ) -> None:
        super().__init__()
        self.network, self.optim, self.loss = network, optim, loss
        self.val_mae, self.test_mae = MeanAbsoluteError(), MeanAbsoluteError()

    def forward(self, batch: Any) -> torch.Tensor:
        # bfloat16 keeps only about three significant digits, which is too few for regression.
        with full_precision(self.device):
            return outputs_of(self.network, batch)

    def training_step(self, batch: Any) -> torch.Tensor:
        outputs, targets = self._outputs_and_targets(batch)
        loss = loss_without_gaps(self.loss, outputs, targets)
        self.log(
            "train_loss",
            loss,
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=len(targets),
        )
        return loss

    def validation_step(self, batch: Any) -> torch.Tensor:
        outputs, targets = self._outputs_and_targets(batch)
        self.val_mae.update(outputs[~targets.isnan()], targets[~targets.isnan()])
        return outputs

    def test_step(self, batch: Any) -> torch.Tensor:
        outputs, targets = self._outputs_and_targets(batch)
        self.test_mae.update(outputs[~targets.isnan()], targets[~targets.isnan()])
        return outputs

    def predict_step(self, batch: Any) -> torch.Tensor:
        outputs = self(batch)
        return outputs.reshape(len(outputs), -1)

    # Under DDP, a rank may get no batch of a small split. The metrics are therefore logged at the
    # end of the split, which every rank reaches.
    def on_validation_epoch_end(self) -> None:
        self.log("val_mae", self.val_mae)

    def on_test_epoch_end(self) -> None:
        self.log("test_mae", self.test_mae)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self.network, int(self.trainer.estimated_stepping_batches))

    def _outputs_and_targets(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self(batch)
        return outputs.float(), targets_of(batch).float().reshape(outputs.shape)
