"""The scores of a split, for classes, tags or values. Each sample counts once on any ranks."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef
from torchmetrics.functional.classification import binary_precision_recall_curve

from stoker.errors import UserError
from stoker.training.class_scores import ClassScores, summarise
from stoker.training.gathering import from_every_rank, gather_state

Metrics = Mapping[str, Metric | None] | None


class Scores(nn.Module):
    """Give it every batch of a split with `update`, and call `finish` on every rank at the end."""

    headline: tuple[str, ...]  # The scores that the console shows.

    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self.metrics: Any = nn.ModuleDict()
        for name, metric in (metrics or {}).items():
            if metric is None:
                continue
            if not isinstance(metric, Metric):
                raise UserError(f"module.metrics.{name}._target_ must make a torchmetrics.Metric.")
            metric.dist_sync_fn, self.metrics[name] = gather_state, metric
        self.headline = ("loss", *self.headline, *self.metrics)
        self.counts: dict[str, Tensor] = {}  # For each class or tag, from the latest split.
        self._batches: list[tuple[Tensor, Tensor, Tensor]] = []

    def predictions(self, outputs: Tensor) -> Tensor:
        """Probabilities, or the values themselves. This is what the metrics are given."""
        return outputs.float()

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> None:
        """`outputs` are logits, or values in their own units. `loss` is the batch's mean."""
        predictions = self.predictions(outputs)
        self._batches.append((predictions, targets, loss.float().expand(len(targets))))
        self._update_metrics(predictions, targets)

    def finish(self, split: str) -> dict[str, float]:
        """The scores by name. The next `update` starts a new split."""
        with warnings.catch_warnings(action="ignore"):  # Of a class or a spread that is lacking.
            scores = self._own_scores(split)
            scores |= {name: self._value_of(metric) for name, metric in self.metrics.items()}
        return scores

    def _own_scores(self, split: str) -> dict[str, float]:
        raise NotImplementedError

    def _update_metrics(self, predictions: Tensor, targets: Tensor) -> None:
        if predictions.shape[1] == 1:
            predictions, targets = predictions[:, 0], targets[:, 0]
        for metric in self.metrics.values():
            is_binary = targets.ndim < predictions.ndim and type(metric).__name__[:6] == "Binary"
            metric.update(predictions[:, 1] if is_binary else predictions, targets)

    def _value_of(self, metric: Metric) -> float:
        """A number for each class or tag is averaged over those that the split has."""
        value, support = metric.compute().cpu(), self.counts.get("support")
        metric.reset()
        if support is not None and value.shape == support.shape:
            value = value[support > 0]
        return value.double().mean().item()

    def _whole_split(self) -> tuple[Tensor, Tensor, float]:
        own = [torch.cat(part).cpu() for part in zip(*self._batches, strict=True)]
        shares, self._batches = filter(None, from_every_rank(own)), []
        predictions, targets, losses = map(torch.cat, zip(*shares, strict=True))
        return predictions, targets, losses.double().mean().item()


class _Classes(Scores):
    headline: tuple[str, ...] = ("accuracy",)

    def __init__(self, num_classes: int, class_counts: list[int], metrics: Metrics) -> None:
        super().__init__(metrics)
        self.by_class, self.class_counts = ClassScores(num_classes), class_counts

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.float().softmax(dim=1)

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor | None = None) -> None:
        self.by_class.update(outputs, targets, loss)
        if self.metrics:
            self._update_metrics(self.predictions(outputs), targets)

    def _own_scores(self, split: str) -> dict[str, float]:
        self.counts = self.by_class.compute()
        self.by_class.reset()
        return summarise(self.counts, self.class_counts)


class _Tags(Scores):
    """Each validation chooses the thresholds anew, and they are saved with the weights."""

    headline: tuple[str, ...] = ("map", "macro_f1")

    def __init__(self, num_tags: int, metrics: Metrics) -> None:
        super().__init__(metrics)
        self.thresholds = torch.full((num_tags,), 0.5)

    def get_extra_state(self) -> Tensor:
        return self.thresholds

    def set_extra_state(self, state: Tensor) -> None:
        self.thresholds = state.cpu()

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.float().sigmoid()

    def update(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> None:
        super().update(outputs, targets.to(torch.int32), loss)

    def _own_scores(self, split: str) -> dict[str, float]:
        scores, truth, loss = self._whole_split()
        curves = torch.tensor([*map(_precision_and_threshold, scores.T, truth.T)])
        if split == "val":
            self.thresholds = curves[:, 1].clone()
        chosen = scores >= self.thresholds
        support, predicted, correct = truth.sum(0), chosen.sum(0), (chosen * truth).sum(0)
        self.counts = {"support": support, "predicted": predicted, "correct": correct}
        self.counts |= {"average_precision": curves[:, 0].clone(), "threshold": self.thresholds}
        return {
            "loss": loss,
            "map": curves[:, 0].nanmean().item(),
            "macro_f1": (2 * correct / (support + predicted)).nanmean().item(),
            "micro_f1": (2 * correct.sum() / (support + predicted).sum()).item(),
        }


class _Values(Scores):
    headline: tuple[str, ...] = ("mae", "spearman")

    def _own_scores(self, split: str) -> dict[str, float]:
        values, truth, loss = self._whole_split()
        each = value_scores(values, truth)
        return {"loss": loss} | {name: own.nanmean().item() for name, own in each.items()}


def make_scores(kind: str, outputs: int, class_counts: list[int], metrics: Metrics) -> Scores:
    """For `classes`, `tags` or `values`, with a network of so many outputs."""
    if kind == "classes":
        return _Classes(outputs, class_counts, metrics)
    return _Tags(outputs, metrics) if kind == "tags" else _Values(metrics)


def value_scores(values: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Each column's errors, in its own units, and its correlations."""
    values, truth = values.double(), truth.double()
    with warnings.catch_warnings(action="ignore"):  # A column with no spread has no correlation.
        columns = list(zip(values.T, truth.T, strict=True))
        pearson = torch.stack([pearson_corrcoef(*column) for column in columns])
        spearman = torch.stack([spearman_corrcoef(*column) for column in columns])
    return {
        "mae": (values - truth).abs().mean(0),
        "rmse": (values - truth).square().mean(0).sqrt(),
        "pearson": pearson,
        "spearman": spearman,
    }


def _precision_and_threshold(scores: Tensor, truth: Tensor) -> tuple[float, float]:
    """One tag's average precision, and the threshold that gives it the best F1."""
    if not truth.any():
        return torch.nan, 0.5
    precision, recall, cuts = binary_precision_recall_curve(scores, truth, validate_args=False)
    best = int((precision * recall / (precision + recall)).nan_to_num()[:-1].argmax())
    # Halfway to the next lower score, no sample of the split lies on the threshold itself.
    threshold = (cuts[best] + (cuts[best - 1] if best else 0)) / 2
    threshold = threshold if not best or threshold > cuts[best - 1] else cuts[best]
    return -(recall.diff() * precision[:-1]).sum().item(), threshold.item()
