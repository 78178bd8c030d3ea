"""The LightningModule for classification."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from annotated_types import Ge, Lt
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy


class Classifier(LightningModule):
    def __init__(
        self,
        network: nn.Module,
        optim: Callable[[nn.Module, int], OptimizerLRSchedulerConfig],
        num_classes: int,
        label_smoothing: Annotated[float, Ge(0), Lt(1)] = 0.0,
    ) -> None:
        super().__init__()
        self.network, self.optim, self.label_smoothing = network, optim, label_smoothing
        # Checking the arguments would make every step wait for the GPU.
        accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
        self.train_accuracy = accuracy
        self.val_accuracy = accuracy.clone()
        self.test_accuracy = accuracy.clone()

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        """A network gets an image as its one argument, and a text's tensors by name."""
        inputs = {name: value for name, value in batch.items() if name not in ("label", "index")}
        return self.network(batch["image"]) if "image" in batch else self.network(**inputs)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self._step("train", batch, self.train_accuracy, self.label_smoothing)

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self._step("val", batch, self.val_accuracy)

    def test_step(self, batch: dict[str, torch.Tensor]) -> None:
        self._step("test", batch, self.test_accuracy)

    def predict_step(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"index": batch["index"], "scores": self(batch).float().softmax(dim=1)}

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self.network, int(self.trainer.estimated_stepping_batches))

    def _step(
        self,
        split: str,
        batch: dict[str, torch.Tensor],
        accuracy: Metric,
        label_smoothing: float = 0.0,
    ) -> torch.Tensor:
        logits, labels = self(batch), batch["label"]
        loss = cross_entropy(logits, labels, label_smoothing=label_smoothing)
        accuracy.update(logits.detach(), labels)
        values: dict[str, Any] = {f"{split}_loss": loss, f"{split}_accuracy": accuracy}
        self.log_dict(values, on_step=False, on_epoch=True, batch_size=len(labels))
        return loss
