"""Compute a split's metrics for classification, multi-label classification or regression.

Each sample counts exactly once, on any number of ranks.
"""

import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.functional import spearman_corrcoef
from torchmetrics.functional.classification import binary_precision_recall_curve

from stoker.core.errors import UserError
from stoker.samples.labels import needs_float64
from stoker.training.class_scores import ClassScores, summarise
from stoker.training.devices import from_every_rank, gather_state

Metrics = Mapping[str, Metric | None] | None
# These metrics compare samples with each other, so they are undefined if all targets are equal.
# torchmetrics may still return a number in that case.
_COMPARES = re.compile("AUROC|Kappa|Corr|R2|ExplainedVariance")


class Scale:
    """A converter between regression targets in their original units and standardised values.

    The statistics are not registered as buffers, because converting a module to a lower precision
    would round them too.

    Args:
        mean: The mean of each target column.
        std: The standard deviation of each target column.

    Example:
        >>> scale = Scale(mean=[100.0], std=[20.0])
        >>> scale.standardised(torch.tensor([[140.0]]))
        tensor([[2.]])
        >>> scale.restored(torch.tensor([[2.0]]))
        tensor([[140.]])
    """

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        dtype = torch.float64 if needs_float64(mean, std) else torch.float32
        self.mean, self.std = torch.tensor([mean, std], dtype=dtype)

    def restored(self, outputs: Tensor) -> Tensor:
        """Convert a network's standardised outputs to the original units."""
        mean, std = self._beside(outputs)
        return outputs * std + mean

    def standardised(self, values: Tensor) -> Tensor:
        """Convert values in the original units to standardised values."""
        mean, std = self._beside(values)
        return (values - mean) / std

    def _beside(self, tensor: Tensor) -> list[Tensor]:
        # Apple's GPUs do not support float64.
        dtype = torch.float32 if tensor.is_mps else None
        return [
            scale.to(tensor.device, dtype, non_blocking=True) for scale in (self.mean, self.std)
        ]


def with_all_digits(values: Tensor) -> Tensor:
    """Convert a tensor to float32, unless it is float64.

    Args:
        values: A tensor of any dtype, such as bfloat16 outputs or integer targets.

    Example:
        >>> with_all_digits(torch.ones(2, dtype=torch.bfloat16)).dtype
        torch.float32
    """
    return values if values.dtype == torch.float64 else values.float()


def loss_without_gaps(
    loss: Callable[[Tensor, Tensor], Tensor], outputs: Tensor, targets: Tensor
) -> Tensor:
    """Compute a regression loss, ignoring the targets that are missing (NaN).

    Args:
        loss: A loss that takes the mean over all elements, and is zero where the output equals the
            target, such as `nn.MSELoss()`.
        outputs: The network's outputs.
        targets: The targets, in the same shape as `outputs`.

    Returns:
        The mean loss over the elements that have a target.

    Example:
        >>> targets = torch.tensor([3.0, torch.nan])
        >>> loss_without_gaps(nn.MSELoss(), torch.tensor([1.0, 5.0]), targets)
        tensor(4.)
    """
    is_gap = targets.isnan()
    mean = loss(outputs.masked_fill(is_gap, 0), targets.masked_fill(is_gap, 0))
    return mean / (1 - is_gap.float().mean())


def predictions_of(kind: str, outputs: Tensor) -> Tensor:
    """Convert logits to probabilities. Regression outputs keep their values."""
    if kind == "values":
        return with_all_digits(outputs)
    return outputs.float().sigmoid() if kind == "tags" else outputs.float().softmax(dim=1)


class Scores(nn.Module):
    """The base class that accumulates the metrics of one split. `make_scores` creates instances.

    Call `update` with every batch of the split. Then call `finish` on every rank.

    Args:
        metrics: Extra torchmetrics metrics, by name. Entries that are None are skipped.

    Example:
        >>> scores = make_scores("values", outputs=1, class_counts=[], metrics=None)
        >>> outputs, targets = torch.tensor([[1.0], [2.0]]), torch.tensor([[1.0], [4.0]])
        >>> scores.update(outputs, targets, nn.functional.mse_loss(outputs, targets))
        >>> scores.finish("val")["mae"]
        1.0
    """

    kind: str
    # The names of the metrics that the console shows.
    headline: tuple[str, ...]

    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self.metrics: Any = nn.ModuleDict()
        for name, metric in (metrics or {}).items():
            if metric is None:
                continue
            if not isinstance(metric, Metric):
                raise UserError(f"module.metrics.{name}._target_ must make a torchmetrics.Metric.")
            metric.dist_sync_fn, self.metrics[name] = gather_state, metric
            if "AUROC" in type(metric).__name__ and getattr(metric, "average", None) == "macro":
                # The macro average would score a class that is absent from the split as 0.
                metric.average = None
        self.headline = ("loss", *self.headline, *self.metrics)
        # The counts for each class or tag, from the latest split.
        self.counts: dict[str, Tensor] = {}
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []
        # For each output, True if its targets are not all equal.
        self._varies = torch.ones(1, dtype=torch.bool)

    def predictions(self, outputs: Tensor) -> Tensor:
        """Convert outputs to the input of the metrics: probabilities, or regression values."""
        return predictions_of(self.kind, outputs)

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> None:
        """Add one batch.

        Args:
            outputs: Logits, or regression values in their original units.
            targets: Class indices, multi-label indicators (0 or 1), or regression targets.
            loss: The mean loss of the batch.
        """
        predictions = self.predictions(outputs)
        self._batches.append((predictions, targets, loss.float().expand(len(targets))))
        self._update_metrics(predictions, targets)

    def finish(self, split: str) -> dict[str, float]:
        """Return the metrics by name, and reset them for the next split.

        A metric that is undefined for the split is NaN. For multi-label classification, the split
        "val" also chooses the decision thresholds.
        """
        # Hide the warnings about absent classes and zero variance.
        with warnings.catch_warnings(action="ignore"):
            scores = self._own_scores(split)
            scores |= {name: self._value_of(metric) for name, metric in self.metrics.items()}
        return scores

    def _own_scores(self, split: str) -> dict[str, float]:
        raise NotImplementedError

    def _update_metrics(self, predictions: Tensor, targets: Tensor) -> None:
        # The extra metrics receive only the samples that have no missing target.
        if self.metrics and targets.is_floating_point():
            is_whole = ~targets.isnan().any(dim=1)
            predictions, targets = predictions[is_whole], targets[is_whole]
        if not self.metrics or not len(targets):
            return
        targets = targets.int() if targets.dtype == torch.bool else targets
        if predictions.shape[1] == 1:
            predictions, targets = predictions[:, 0], targets[:, 0]
        for metric in self.metrics.values():
            is_binary = targets.ndim < predictions.ndim and type(metric).__name__[:6] == "Binary"
            metric.update(predictions[:, 1] if is_binary else predictions, targets)

    def _value_of(self, metric: Metric) -> float:
        """Compute and reset a metric. A per-output metric is averaged where it is defined."""
        exists = self.counts["support"] > 0 if self.counts else torch.ones_like(self._varies)
        exists = self._varies if _COMPARES.search(type(metric).__name__) else exists
        value = metric.compute().cpu() if exists.any() else torch.tensor(math.nan)
        metric.reset()
        return (value[exists] if value.shape == exists.shape else value).double().nanmean().item()

    def _whole_split(self) -> tuple[Tensor, Tensor, float]:
        of_this_rank = [torch.cat(part).cpu() for part in zip(*self._batches, strict=True)]
        shares, self._batches = filter(None, from_every_rank(of_this_rank)), []
        predictions, targets, losses = map(torch.cat, zip(*shares, strict=True))
        return predictions, targets, losses.double().mean().item()


class _Classes(Scores):
    kind = "classes"
    headline: tuple[str, ...] = ("accuracy",)

    def __init__(self, num_classes: int, class_counts: list[int], metrics: Metrics) -> None:
        super().__init__(metrics)
        self.by_class, self.class_counts = ClassScores(num_classes), class_counts

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor | None = None) -> None:
        self.by_class.update(outputs, targets, loss)
        if self.metrics:
            self._update_metrics(self.predictions(outputs), targets)

    def _own_scores(self, split: str) -> dict[str, float]:
        self.counts = self.by_class.compute()
        self.by_class.reset()
        support = self.counts["support"]
        self._varies = (support > 0) & (support < support.sum())
        return summarise(self.counts, self.class_counts)


class _Tags(Scores):
    """The metrics for multi-label classification.

    Each validation chooses new decision thresholds, which are saved with the weights.
    """

    kind = "tags"
    headline: tuple[str, ...] = ("map", "macro_f1")

    def __init__(self, num_tags: int, metrics: Metrics) -> None:
        super().__init__(metrics)
        self.thresholds = torch.full((num_tags,), 0.5)

    def get_extra_state(self) -> Tensor:
        return self.thresholds

    def set_extra_state(self, state: Tensor) -> None:
        self.thresholds = state.cpu()

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> None:
        super().update(outputs, targets.to(torch.int32).bool(), loss)

    def _own_scores(self, split: str) -> dict[str, float]:
        scores, truth, loss = self._whole_split()
        curves = torch.tensor([*map(_precision_and_threshold, scores.T, truth.T)])
        if split == "val":
            self.thresholds = curves[:, 1].clone()
        chosen = scores >= self.thresholds
        support, predicted, correct = truth.sum(0), chosen.sum(0), (chosen * truth).sum(0)
        self._varies = (support > 0) & (support < len(truth))
        self.counts = {"support": support, "predicted": predicted, "correct": correct}
        self.counts |= {"average_precision": curves[:, 0].clone(), "threshold": self.thresholds}
        return {
            "loss": loss,
            "map": curves[:, 0].nanmean().item(),
            "macro_f1": (2 * correct / (support + predicted)).nanmean().item(),
            "micro_f1": (2 * correct.sum() / (support + predicted).sum()).item(),
        }


class _Values(Scores):
    kind = "values"
    headline: tuple[str, ...] = ("mae", "spearman")

    def _own_scores(self, split: str) -> dict[str, float]:
        values, truth, loss = self._whole_split()
        each = value_scores(values, truth)
        self._varies = torch.tensor([_varies(column[~column.isnan()]) for column in truth.T])
        return {"loss": loss} | {
            name: by_column.nanmean().item() for name, by_column in each.items()
        }


def make_scores(kind: str, outputs: int, class_counts: list[int], metrics: Metrics) -> Scores:
    """Create the `Scores` for a kind of target.

    Args:
        kind: "classes", "tags" (multi-label classification) or "values" (regression).
        outputs: The number of outputs of the network.
        class_counts: The number of training samples in each class, or an empty list. If the classes
            differ in size, the head, middle and tail classes are also scored separately.
        metrics: Extra torchmetrics metrics by name, or None.

    Example:
        >>> scores = make_scores("classes", outputs=2, class_counts=[50, 50], metrics=None)
        >>> logits, labels = torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1])
        >>> scores.update(logits, labels, nn.functional.cross_entropy(logits, labels))
        >>> scores.finish("val")["accuracy"]
        0.5
    """
    if kind == "classes":
        return _Classes(outputs, class_counts, metrics)
    return _Tags(outputs, metrics) if kind == "tags" else _Values(metrics)


def value_scores(values: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Return the MAE, the RMSE and the correlations of each column, ignoring missing targets."""
    values, truth = values.double(), truth.double()
    pearson, spearman = torch.tensor([*map(_correlations, values.T, truth.T)]).T
    return {
        "mae": (values - truth).abs().nanmean(0),
        "rmse": (values - truth).square().nanmean(0).sqrt(),
        "pearson": pearson,
        "spearman": spearman,
    }


def _correlations(values: Tensor, truth: Tensor) -> tuple[float, float]:
    values, truth = values[~truth.isnan()], truth[~truth.isnan()]
    if not _varies(values) or not _varies(truth):
        return math.nan, math.nan
    pearson = torch.corrcoef(torch.stack([values, truth]))[0, 1]
    return pearson.item(), spearman_corrcoef(values, truth).item()


def _varies(values: Tensor) -> bool:
    return bool((values != values[:1]).any())


def _precision_and_threshold(scores: Tensor, truth: Tensor) -> tuple[float, float]:
    """Return one tag's average precision, and the threshold that maximises its F1 score."""
    if not truth.any():
        return torch.nan, 0.5
    precision, recall, cuts = binary_precision_recall_curve(
        scores, truth.int(), validate_args=False
    )
    best = int((precision * recall / (precision + recall)).nan_to_num()[:-1].argmax())
    # Put the threshold halfway to the next lower score, so that no sample lies exactly on it.
    threshold = (cuts[best] + (cuts[best - 1] if best else 0)) / 2
    threshold = threshold if not best or threshold > cuts[best - 1] else cuts[best]
    return -(recall.diff() * precision[:-1]).sum().item(), threshold.item()
