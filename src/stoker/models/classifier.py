"""The LightningModule for classification."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from annotated_types import Ge, Lt
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.nn.functional import cross_entropy

from stoker.errors import UserError
from stoker.loading.batch import Batch
from stoker.models.batches import check_labels, outputs_of, targets_of
from stoker.models.class_scores import ClassScores, Mean, summarise
from stoker.training.precision import full_precision


class Classifier(LightningModule):
    loss_weights: torch.Tensor | None
    logit_shift: torch.Tensor

    def __init__(
        self,
        network: nn.Module,
        optim: Callable[[nn.Module, int], OptimizerLRSchedulerConfig],
        num_classes: int,
        class_counts: list[int] | None = None,
        label_smoothing: Annotated[float, Ge(0), Lt(1)] = 0.0,
        class_weighting: Annotated[float, Ge(0)] = 0.0,
        logit_adjustment: Annotated[float, Ge(0)] = 0.0,
    ) -> None:
        super().__init__()
        self.network, self.optim, self.class_counts = network, optim, class_counts or []
        asked = {"class_weighting": class_weighting, "logit_adjustment": logit_adjustment}
        self.corrections = [f"module.{name}" for name, strength in asked.items() if strength]
        if self.corrections and not class_counts:
            raise UserError(
                f"{self.corrections[0]} needs the size of each class. "
                "Give the Dataset a `targets` attribute that lists every sample's class."
            )
        # Smoothing hands rare classes a share of every sample, which a correction would magnify.
        self.label_smoothing = 0.0 if self.corrections else label_smoothing
        sizes = torch.tensor(class_counts or [1] * num_classes).clamp(min=1).float()
        weights = sizes**-class_weighting if class_weighting else None
        self.register_buffer("loss_weights", weights, persistent=False)
        self.register_buffer("logit_shift", logit_adjustment * sizes.log(), persistent=False)
        # How often each class has been trained on. As a buffer, DDP would copy it between ranks.
        self.drawn = torch.zeros(num_classes, dtype=torch.int64)

        self.train_loss, self.train_accuracy = Mean(), Mean()
        self.class_scores = ClassScores(num_classes)
        self.latest_counts: dict[str, torch.Tensor] = {}  # From the latest validation or test.

    def forward(self, batch: Any) -> torch.Tensor:
        return outputs_of(self.network, batch)

    def training_step(self, batch: Any) -> torch.Tensor:
        logits, labels = self(batch), self._labels(batch)
        # The shift explains how common each class is, so the network learns only what is left.
        loss = cross_entropy(
            logits + self.logit_shift,
            labels,
            self.loss_weights,
            label_smoothing=self.label_smoothing,
        )
        self.train_loss.update(loss, len(labels))
        self.train_accuracy.update((logits.argmax(dim=1) == labels).float().mean(), len(labels))
        self.drawn = self.drawn.to(self.device).index_add_(0, labels, torch.ones_like(labels))
        # Lightning reads a Metric at the epoch's end, so once is enough, and logging is costly.
        if self.train_loss.update_count == 1:
            means = {"train_loss": self.train_loss, "train_accuracy": self.train_accuracy}
            self.log_dict(means, prog_bar=True, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: Any) -> torch.Tensor:
        # In full precision, a score depends neither on the batches nor on the kind of device.
        with full_precision(self.device):
            logits = self(batch)
        self.class_scores.update(logits, self._labels(batch))
        return logits

    def test_step(self, batch: Any) -> torch.Tensor:
        return self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"index": batch["index"], "scores": self(batch).float().softmax(dim=1)}

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self.network, int(self.trainer.estimated_stepping_batches))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["class_scores"], checkpoint["drawn"] = self.latest_counts, self._drawn_by_all()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.drawn = checkpoint.get("drawn", self.drawn) * self.trainer.is_global_zero

    def on_train_end(self) -> None:
        self.drawn = self._drawn_by_all() * self.trainer.is_global_zero

    def _labels(self, batch: Any) -> torch.Tensor:
        labels = targets_of(batch)
        # To look waits for a GPU, so there a user's own labels are checked in one epoch only.
        if not isinstance(batch, Batch) and (self.device.type == "cpu" or not self.current_epoch):
            check_labels(labels, len(self.drawn))
        return labels.long()

    def _drawn_by_all(self) -> torch.Tensor:
        own = self.drawn.to(self.trainer.strategy.root_device, copy=True)
        return self.trainer.strategy.reduce(own, reduce_op="sum").cpu()

    def _log_scores(self, split: str) -> None:
        """The ranks have unequal shares of a split, so they meet only here, at its end."""
        self.latest_counts = self.class_scores.compute()
        self.class_scores.reset()
        for name, score in summarise(self.latest_counts, self.class_counts).items():
            self.log(f"{split}_{name}", score, prog_bar=name in ("loss", "accuracy"))
