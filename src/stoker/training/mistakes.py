"""Collect the mistakes that a classifier is most confident of."""

import heapq
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.loading.batch import Batch
from stoker.training.batches import targets_of

KEPT = 100


class Mistake(NamedTuple):
    """A wrong guess, and the probability that the model gave it."""

    score: float
    row: int
    label: int
    guess: int


class Mistakes(Callback):
    """For a module whose evaluation steps return logits, on one of the engine's loaders."""

    enabled = False

    def __init__(self) -> None:
        self.most_confident: list[Mistake] = []

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.enabled:
            loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            self._steps = loader.plan.steps(0)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, logits: Any, batch: Any, *others: Any
    ) -> None:
        self.enabled &= isinstance(logits, torch.Tensor) and logits.ndim == 2
        if not self.enabled:
            return
        rows = batch["index"] if isinstance(batch, Batch) else next(self._steps).rows
        scores, guesses = logits.float().softmax(dim=1).max(dim=1)
        columns = (scores, rows, targets_of(batch).long(), guesses)
        found = (Mistake(*row) for row in zip(*(c.tolist() for c in columns), strict=True))
        wrong = [mistake for mistake in found if mistake.label != mistake.guess]
        self.most_confident = heapq.nlargest(KEPT, self.most_confident + wrong)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:
            shares: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(shares, self.most_confident)
            self.most_confident = heapq.nlargest(
                KEPT, (mistake for share in shares for mistake in share)
            )

    on_validation_start = on_test_start
    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]
    on_validation_end = on_test_end
