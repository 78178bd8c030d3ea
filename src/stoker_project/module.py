"""The LightningModule for classification: its step, its loss and its metrics."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from annotated_types import Ge, Lt
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric

from stoker import UserError, outputs_of, targets_of
from stoker.loading.batch import Batch
from stoker.training.batches import check_labels
from stoker.training.class_scores import ClassScores, summarise
from stoker.training.precision import full_precision


class Classifier(LightningModule):
    """Trains `network` to give one class for each image, text or array.

    The run supplies `network`, `optim`, `num_classes` and `class_counts`, and the rest comes from
    `conf/module/classifier.yaml`. For its class reports the run reads three attributes:
    `latest_counts`, `drawn` and `corrections`.
    """

    lr: float | None = None  # Lightning's LearningRateFinder notes its choice here.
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
        self.network = network
        self.optim = optim
        self.class_counts = class_counts or []

        # Two ways to make up for classes of unequal size. See docs/longtail.md.
        asked = {"class_weighting": class_weighting, "logit_adjustment": logit_adjustment}
        self.corrections = [f"module.{name}" for name, strength in asked.items() if strength]
        if self.corrections and not class_counts:
            raise UserError(
                f"{self.corrections[0]} needs the size of each class. "
                "Give the Dataset a `targets` attribute that lists every sample's class."
            )
        sizes = torch.tensor(class_counts or [1] * num_classes).clamp(min=1).float()
        weights = sizes**-class_weighting if class_weighting else None
        self.register_buffer("loss_weights", weights, persistent=False)
        self.register_buffer("logit_shift", logit_adjustment * sizes.log(), persistent=False)
        # Smoothing hands rare classes a share of every sample, which a correction would magnify.
        self.label_smoothing = 0.0 if self.corrections else label_smoothing

        # To look for NaN would make every step wait for the GPU. The run watches for it anyway.
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.train_accuracy = MeanMetric(nan_strategy="disable")
        self.class_scores = ClassScores(num_classes)
        self.latest_counts: dict[str, torch.Tensor] = {}  # From the latest validation or test.
        # How often each class has been trained on. As a buffer, DDP would copy it between ranks.
        self.drawn = torch.zeros(num_classes, dtype=torch.int64)

    def forward(self, batch: Any) -> torch.Tensor:
        return outputs_of(self.network, batch)

    def training_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The loss that is minimised. `val_loss` and `test_loss` are plain cross-entropy."""
        # The shift explains how common each class is, so the network learns only what is left.
        logits = logits + self.logit_shift
        return cross_entropy(
            logits, labels, self.loss_weights, label_smoothing=self.label_smoothing
        )

    def training_step(self, batch: Any) -> torch.Tensor:
        logits, labels = self(batch), self._labels(batch)
        loss = self.training_loss(logits, labels)

        self.train_loss.update(loss.detach().expand(len(labels)))  # Once for each sample.
        self.train_accuracy.update(logits.argmax(dim=1) == labels)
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
        labels = self._labels(batch)
        self.class_scores.update(logits, labels)
        return logits

    def test_step(self, batch: Any) -> torch.Tensor:
        return self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        """The ranks have unequal shares of a split, so they meet only here, at its end."""
        self.latest_counts = self.class_scores.compute()
        self.class_scores.reset()
        scores = summarise(self.latest_counts, self.class_counts)
        for name, score in scores.items():
            # Every rank has the same score by now, so the largest is that score, unrounded.
            shown = name in ("loss", "accuracy")
            self.log(f"{split}_{name}", score, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        """`task=predict` turns `scores` into a label, and any other entry into a column."""
        predictions = {"scores": self(batch).float().softmax(dim=1)}
        if isinstance(batch, dict) and "index" in batch:
            predictions["index"] = batch["index"]
        return predictions

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self.network, int(self.trainer.estimated_stepping_batches))

    def on_train_start(self) -> None:
        # `bf16-true` converts a metric's state too, and a sum in bfloat16 soon stops growing.
        self.train_loss.set_dtype(torch.float32)
        self.train_accuracy.set_dtype(torch.float32)

    # The remaining hooks carry the counts for the class reports across ranks and resumes.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["class_scores"] = self.latest_counts
        checkpoint["drawn"] = self._drawn_by_all()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._keep_on_first_rank(checkpoint.get("drawn", self.drawn))

    def on_train_end(self) -> None:
        self._keep_on_first_rank(self._drawn_by_all())

    def _keep_on_first_rank(self, drawn: torch.Tensor) -> None:
        self.drawn = drawn.clone() if self.trainer.is_global_zero else torch.zeros_like(drawn)

    def _drawn_by_all(self) -> torch.Tensor:
        own = self.drawn.to(self.trainer.strategy.root_device, copy=True)
        return self.trainer.strategy.reduce(own, reduce_op="sum").cpu()

    def _labels(self, batch: Any) -> torch.Tensor:
        labels = targets_of(batch)
        # To look waits for a GPU, so there a Dataset's own labels are checked in one epoch only.
        if not isinstance(batch, Batch) and (self.device.type == "cpu" or not self.current_epoch):
            check_labels(labels, len(self.drawn))
        return labels.long()
