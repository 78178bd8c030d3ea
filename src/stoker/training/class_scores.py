"""Count hits and misses by class, and work out the scores that follow from the counts."""

import torch
from torch.nn.functional import cross_entropy
from torchmetrics import Metric

MAX_CONFUSION_CLASSES = 1000  # The matrix grows with the square of this.


class ClassScores(Metric):
    """torchmetrics' own per-class scores build a whole confusion matrix in every step."""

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
        """`loss` is the batch's mean, and by default its cross-entropy."""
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
    """The largest third of the classes in training, the middle ones, and the smallest third."""
    ranked = sorted(range(len(class_counts)), key=lambda label: -class_counts[label])
    third = max(1, round(len(ranked) / 3))
    return {"head": ranked[:third], "middle": ranked[third:-third], "tail": ranked[-third:]}


def summarise(counts: dict[str, torch.Tensor], class_counts: list[int]) -> dict[str, float]:
    """As in scikit-learn, a class that the split lacks has no part in the mean of recalls."""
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
