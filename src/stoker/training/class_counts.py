"""Keep the counts for the class reports, across ranks and resumes."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.training.batches import own_targets_of


def kind_learnt_by(module: Any) -> str | None:
    """`classes`, `tags` or `values`, if the module says which it learns.

    The evaluation steps of such a module return logits, or values in their own units.
    """
    return getattr(module, "target_kind", "classes" if hasattr(module, "latest_counts") else None)


class ClassCounts(Callback):
    """Counts how often each class or tag is trained on, for a module that keeps `latest_counts`."""

    drawn = torch.zeros(0, dtype=torch.int64)  # On this rank.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if not len(self.drawn):
            return
        labels, drawn = own_targets_of(batch), self.drawn.to(pl_module.device)
        if kind_learnt_by(pl_module) == "tags":
            self.drawn = drawn + labels.long().sum(0)
        else:
            labels = labels.argmax(dim=1) if labels.ndim > 1 else labels.long()
            self.drawn = drawn.index_add(0, labels, torch.ones_like(labels))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if len(self.drawn):
            checkpoint["class_scores"] = pl_module.latest_counts
            checkpoint["drawn"] = self._drawn_by_all(trainer)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._keep_on_first_rank(trainer, checkpoint.get("drawn", self.drawn))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self.drawn):
            self._keep_on_first_rank(trainer, self._drawn_by_all(trainer))

    def start(self, module: LightningModule, num_classes: int) -> None:
        """A module that has a `drawn` of its own counts for itself."""
        counts = hasattr(module, "latest_counts") and not hasattr(module, "drawn")
        self.drawn = torch.zeros(num_classes if counts else 0, dtype=torch.int64)

    def _keep_on_first_rank(self, trainer: Trainer, drawn: torch.Tensor) -> None:
        if len(self.drawn):
            self.drawn = drawn.clone() if trainer.is_global_zero else torch.zeros_like(drawn)

    def _drawn_by_all(self, trainer: Trainer) -> torch.Tensor:
        own = self.drawn.to(trainer.strategy.root_device, copy=True)
        return trainer.strategy.reduce(own, reduce_op="sum").cpu()
