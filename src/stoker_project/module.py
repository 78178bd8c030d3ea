"""The LightningModule for classification, multi-label classification and regression."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Lt
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric, Metric

from stoker import UserError, outputs_of, targets_of
from stoker.loading import Batch
from stoker.training import (
    Scale,
    Scores,
    check_labels,
    class_numbers,
    full_precision,
    loss_without_gaps,
    make_scores,
    start_at_shares,
    with_all_digits,
    with_batch_counted,
)

LOSSES = {"classes": nn.CrossEntropyLoss, "tags": nn.BCEWithLogitsLoss, "values": nn.MSELoss}


class Classifier(LightningModule):
    """A module that trains `network` to predict one class, several tags, or numbers per sample.

    The arguments from `label_smoothing` to `metrics` come from `conf/module/classifier.yaml`, and
    the run supplies the others. To write its reports, the run reads the outputs of the evaluation
    steps, and the attributes `target_kind`, `class_counts`, `corrections`, `latest_counts` and
    `drawn`.

    Args:
        network: The network that `model=` selects.
        optim: The function that `optim=` selects. It builds the optimiser and the scheduler from
            the network and the total number of steps.
        num_classes: The number of outputs: classes, tags or regression targets.
        class_counts: The number of training samples in each class.
        label_smoothing: The label smoothing of the default classification loss. It is not applied
            together with `class_weighting` or `logit_adjustment`.
        class_weighting: Each class is weighted by `size ** -class_weighting` in the training loss.
            With 1, all classes count equally.
        logit_adjustment: In training, this multiple of the log of each class's size is added to the
            class's logit.
        loss: A loss to use in place of the default in `LOSSES`.
        metrics: Extra torchmetrics metrics for validation and testing, by name.
        target_kind: "classes", "tags" (multi-label classification) or "values" (regression).
        tag_shares: The fraction of training samples that have each tag. It initialises the bias of
            the last layer.
        value_mean: The mean of each regression target in the training split.
        value_std: The standard deviation of each regression target in the training split.
    """

    # Lightning's LearningRateFinder stores the learning rate that it suggests here.
    lr: float | None = None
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
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        metrics: dict[str, Metric | None] | None = None,
        target_kind: Literal["classes", "tags", "values"] = "classes",
        tag_shares: list[float] | None = None,
        value_mean: list[float] | None = None,
        value_std: list[float] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.optim = network, optim
        self.target_kind, self.class_counts = target_kind, class_counts or []
        self.loss = loss or LOSSES[target_kind]()
        self.has_default_loss = loss is None and target_kind == "classes"
        if tag_shares:
            start_at_shares(network, tag_shares)
        self.scale = Scale(value_mean or [0.0], value_std or [1.0])
        self.value_mean, self.value_std = self.scale.mean, self.scale.std

        # These are two ways to correct for class imbalance.
        asked = {"class_weighting": class_weighting, "logit_adjustment": logit_adjustment}
        self.corrections = [f"module.{name}" for name, strength in asked.items() if strength]
        if self.corrections and not self.has_default_loss:
            raise UserError(
                f"{self.corrections[0]} changes only the default loss for classes. Set it to 0; "
                "correction=sqrt samples rare classes and tags more often, with any loss."
            )
        if self.corrections and not class_counts:
            raise UserError(
                f"{self.corrections[0]} needs the size of each class. "
                "Give the Dataset a `targets` attribute that lists every sample's class."
            )
        sizes = torch.tensor(class_counts or [1] * num_classes).clamp(min=1).float()
        weights = sizes**-class_weighting if class_weighting else None
        self.register_buffer("loss_weights", weights, persistent=False)
        self.register_buffer("logit_shift", logit_adjustment * sizes.log(), persistent=False)
        # Label smoothing gives rare classes a part of every sample's target. An imbalance
        # correction would magnify that part, so the two are not combined.
        self.label_smoothing = 0.0 if self.corrections else label_smoothing

        # Checking for NaN here would make every step wait for the GPU. The run checks the loss
        # itself.
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.train_accuracy = MeanMetric(nan_strategy="disable")
        self.class_scores: Scores = make_scores(
            target_kind, num_classes, self.class_counts, metrics
        )
        # The counts per class from the latest validation or test.
        self.latest_counts: dict[str, torch.Tensor] = {}
        # How often this rank has trained on each class. This is not a buffer, because DDP would
        # overwrite a buffer with the counts of rank 0.
        self.drawn = torch.zeros(num_classes, dtype=torch.int64)

    def forward(self, batch: Any) -> torch.Tensor:
        """Return logits, or for regression the predicted values in their original units.

        For regression, the network itself outputs standardised values.
        """
        outputs = outputs_of(self.network, batch)
        return self.scale.restored(outputs) if self.target_kind == "values" else outputs

    def compute_loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Compute `module.loss`, with no label smoothing and no imbalance correction.

        For regression, the outputs and targets are standardised, and missing targets are ignored.
        """
        if self.target_kind != "values":
            return self.loss(outputs, labels)
        outputs, labels = (self.scale.standardised(tensor).float() for tensor in (outputs, labels))
        return loss_without_gaps(self.loss, outputs, labels)

    def training_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Compute the training loss.

        The default classification loss is cross-entropy, with either label smoothing or the
        imbalance corrections. Validation uses neither, so that runs can be compared.
        """
        if not self.has_default_loss:
            return self.compute_loss(logits, labels)
        if self.corrections:
            # Logit adjustment: the shift accounts for how common each class is, so the network does
            # not have to learn the class frequencies.
            logits = logits + self.logit_shift
        loss = cross_entropy(
            logits, labels, self.loss_weights, label_smoothing=self.label_smoothing
        )
        # torch divides by the class weights only if the labels are class indices. Do the same for
        # labels that are probabilities.
        if self.loss_weights is not None and labels.ndim > 1:
            return loss / (labels * self.loss_weights).sum(dim=1).mean()
        return loss

    def training_step(self, batch: Any) -> torch.Tensor:
        outputs, labels = self(batch), self._labels(batch)
        if isinstance(batch, dict) and "other_label" in batch and self.target_kind == "classes":
            # MixUp and CutMix give each sample two labels. Blending the two losses, instead of the
            # two labels, works with any loss function.
            own_loss, other = (
                self.training_loss(outputs, batch[k]) for k in ("own_label", "other_label")
            )
            loss = own_loss + batch["other_share"][0] * (other - own_loss)
        else:
            loss = self.training_loss(outputs, labels)

        means = {"train_loss": self.train_loss}
        # Repeat the loss for each sample, so that a smaller batch counts for less in the mean.
        self.train_loss.update(loss.detach().expand(len(labels)))
        if self.target_kind == "classes":
            means["train_accuracy"] = self.train_accuracy
            self.train_accuracy.update(outputs.argmax(dim=1) == class_numbers(labels))
        self.drawn = with_batch_counted(self.drawn, batch, self.target_kind)
        # Logging is slow, so log once per epoch. Lightning keeps the Metric objects, and computes
        # their values at the end of the epoch.
        if self.train_loss.update_count == 1:
            self.log_dict(means, prog_bar=True, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: Any) -> torch.Tensor:
        # In full precision, the metrics do not depend on the batching or on the type of device.
        with full_precision(self.device):
            outputs, labels = self(batch), self._labels(batch)
            loss = self.compute_loss(with_all_digits(outputs), labels)
        truth = class_numbers(labels) if self.target_kind == "classes" else labels
        self.class_scores.update(outputs, truth, loss)
        return outputs

    def test_step(self, batch: Any) -> torch.Tensor:
        return self.validation_step(batch)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _log_scores(self, split: str) -> None:
        """Compute and log a split's metrics.

        The ranks may have different numbers of batches, so they synchronise only here, at the end
        of the split.
        """
        scores = self.class_scores.finish(split)
        self.latest_counts = self.class_scores.counts
        for name, score in scores.items():
            # Every rank has the same score by now. Their maximum is exactly that score, while their
            # mean could add a rounding error.
            shown = name in self.class_scores.headline
            self.log(f"{split}_{name}", score, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def predict_step(self, batch: Any) -> dict[str, torch.Tensor]:
        """Return a batch's probabilities as `scores`, or its regression outputs as `values`.

        `task=predict` turns `scores` into labels, and writes any other entry as columns.
        """
        name = "values" if self.target_kind == "values" else "scores"
        predictions = {name: self.class_scores.predictions(self(batch))}
        if isinstance(batch, dict) and "index" in batch:
            predictions["index"] = batch["index"]
        return predictions

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self.network, int(self.trainer.estimated_stepping_batches))

    def on_train_start(self) -> None:
        # `bf16-true` converts a metric's state too, and a sum in bfloat16 soon stops growing.
        self.train_loss.set_dtype(torch.float32)
        self.train_accuracy.set_dtype(torch.float32)

    def _labels(self, batch: Any) -> torch.Tensor:
        labels = targets_of(batch)
        if self.target_kind != "classes":
            labels = with_all_digits(labels) if self.target_kind == "values" else labels.float()
            return labels.reshape(len(labels), -1)
        # Labels from your own Dataset are checked here. The check waits for the GPU, so on a GPU it
        # runs only in the first epoch.
        if not isinstance(batch, Batch) and (self.device.type == "cpu" or not self.current_epoch):
            check_labels(labels, len(self.drawn))
        return labels if labels.ndim > 1 else labels.long()
