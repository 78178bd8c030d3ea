"""Count predictions per class, across ranks and resumes, and compute metrics from the counts."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

from stoker.training.batches import class_numbers, targets_of
from stoker.training.protocols import CountsClasses

# The confusion matrix grows with the square of the number of classes.
MAX_CONFUSION_CLASSES = 1000


class ClassScores(Metric):
    """A metric that accumulates the loss, the counts per class and the confusion matrix.

    The per-class metrics of torchmetrics would build a whole confusion matrix in every step.
    """

    full_state_update = False
    support: torch.Tensor
    predicted: torch.Tensor
    correct: torch.Tensor
    confusion: torch.Tensor
    loss: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        for name in ("support", "predicted", "correct"):
            self.add_state(name, torch.zeros(num_classes, dtype=torch.int64), "sum")
        self.add_state("loss", torch.zeros(()), "sum")
        side = num_classes if num_classes <= MAX_CONFUSION_CLASSES else 1
        self.add_state("confusion", torch.zeros(side, side, dtype=torch.int64), "sum")

    def update(
        self, logits: torch.Tensor, labels: torch.Tensor, loss: torch.Tensor | None = None
    ) -> None:
        """Count one batch. `loss` is the batch's mean loss, and defaults to the cross-entropy."""
        guesses, ones = logits.argmax(dim=1), torch.ones_like(labels)
        loss = cross_entropy(logits.float(), labels) if loss is None else loss.float()
        # `bf16-true` converts a metric's state too, and a sum in bfloat16 soon stops growing.
        self.loss = self.loss.float() + loss * len(labels)
        self.support.index_add_(0, labels, ones)
        self.predicted.index_add_(0, guesses, ones)
        self.correct.index_add_(0, labels, (guesses == labels).long())
        if (side := len(self.confusion)) > 1:
            self.confusion.view(-1).index_add_(0, labels * side + guesses, ones)

    def compute(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name).cpu().clone() for name in self.metric_state}


def size_groups(class_counts: list[int]) -> dict[str, list[int]]:
    """Group the classes by training size: the largest third, the middle and the smallest third."""
    ranked = sorted(range(len(class_counts)), key=lambda label: -class_counts[label])
    third = max(1, round(len(ranked) / 3))
    return {"head": ranked[:third], "middle": ranked[third:-third], "tail": ranked[-third:]}


def summarise(counts: dict[str, torch.Tensor], class_counts: list[int]) -> dict[str, float]:
    """Compute the loss, the accuracies and the macro F1 from the counts of `ClassScores`.

    As in scikit-learn, balanced accuracy ignores a class that has no samples in the split.
    """
    support, predicted, correct = (counts[n].double() for n in ("support", "predicted", "correct"))
    recall = correct / support
    scores = {
        "loss": counts["loss"] / support.sum(),
        "accuracy": correct.sum() / support.sum(),
        "balanced_accuracy": recall.nanmean(),
        "macro_f1": (2 * correct / (support + predicted)).nanmean(),
    }
    if len(set(class_counts)) > 1:
        scores |= {
            f"{g}_accuracy": recall[c].nanmean() for g, c in size_groups(class_counts).items()
        }
    return {
        name: score.item() for name, score in scores.items() if name == "loss" or not score.isnan()
    }


def with_batch_counted(drawn: torch.Tensor, batch: Any, kind: str) -> torch.Tensor:
    """Add a training batch to the counts of how often each class or tag has been trained on.

    After MixUp or CutMix, each sample counts towards its original label.

    Args:
        drawn: The counts so far, with one element per class or tag. The tensor is not modified.
        batch: A batch that `targets_of` accepts.
        kind: "classes", "tags" (multi-label classification) or "values" (regression).

    Returns:
        The new counts, on the device of the labels. For regression, `drawn` is returned unchanged.

    Example:
        >>> batch = {"label": torch.tensor([0, 2, 2])}
        >>> with_batch_counted(torch.zeros(3, dtype=torch.int64), batch, "classes")
        tensor([1, 0, 2])
    """
    if kind == "values":
        return drawn
    labels = (
        batch["own_label"]
        if isinstance(batch, dict) and "own_label" in batch
        else targets_of(batch)
    )
    if kind == "tags":
        return drawn.to(labels.device) + labels.long().sum(0)
    labels = class_numbers(labels)
    return drawn.to(labels.device).index_add(0, labels, torch.ones_like(labels))


class ClassCounts(Callback):
    """A callback that saves a module's `latest_counts` and `drawn` in each checkpoint.

    Each rank counts only its own samples in `drawn`, so the checkpoint stores the sum over ranks.
    """

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(module, CountsClasses):
            checkpoint["class_scores"] = module.latest_counts
            checkpoint["drawn"] = _drawn_by_all(trainer, module)

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if isinstance(module, CountsClasses):
            _keep_on_first_rank(trainer, module, checkpoint.get("drawn", module.drawn))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if isinstance(module, CountsClasses):
            _keep_on_first_rank(trainer, module, _drawn_by_all(trainer, module))


def _keep_on_first_rank(trainer: Trainer, module: CountsClasses, drawn: torch.Tensor) -> None:
    module.drawn = drawn.clone() if trainer.is_global_zero else torch.zeros_like(drawn)


def _drawn_by_all(trainer: Trainer, module: CountsClasses) -> torch.Tensor:
    drawn = module.drawn.to(trainer.strategy.root_device, copy=True)
    return trainer.strategy.reduce(drawn, reduce_op="sum").cpu()
