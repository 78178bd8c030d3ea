"""Collect the mistakes that a classifier is surest of."""

import heapq
from typing import Any, NamedTuple

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.loading.batch import Batch
from stoker.models.batches import targets_of

KEPT = 100


class Mistake(NamedTuple):
    score: float
    row: int
    label: int
    guess: int


class Mistakes(Callback):
    def __init__(self) -> None:
        self.surest: list[Mistake] = []

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = trainer.test_dataloaders.plan.steps(0)  # type: ignore[union-attr]

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, logits: Any, batch: Any, *others: Any
    ) -> None:
        rows = batch["index"] if isinstance(batch, Batch) else next(self._steps).rows
        scores, guesses = logits.float().softmax(dim=1).max(dim=1)
        columns = (scores, rows, targets_of(batch).long(), guesses)
        found = (Mistake(*row) for row in zip(*(c.tolist() for c in columns), strict=True))
        wrong = [mistake for mistake in found if mistake.label != mistake.guess]
        self.surest = heapq.nlargest(KEPT, self.surest + wrong)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:
            shares: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(shares, self.surest)
            self.surest = heapq.nlargest(KEPT, (mistake for share in shares for mistake in share))
