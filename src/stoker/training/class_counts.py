"""Keep the counts for the class reports, across ranks and resumes."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from stoker.training.batches import class_numbers, targets_of
from stoker.training.protocols import CountsClasses


def with_batch_counted(drawn: torch.Tensor, batch: Any, kind: str) -> torch.Tensor:
    """How often each class or tag has been trained on, with this batch too."""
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
    """For a module that has `latest_counts` and `drawn`, of which each rank counts its own."""

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if isinstance(module, CountsClasses):
            checkpoint["class_scores"] = module.latest_counts
            checkpoint["drawn"] = _drawn_by_all(trainer, module)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if isinstance(module, CountsClasses):
            _keep_on_first_rank(trainer, module, checkpoint.get("drawn", module.drawn))

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if isinstance(module, CountsClasses):
            _keep_on_first_rank(trainer, module, _drawn_by_all(trainer, module))


def _keep_on_first_rank(trainer: Trainer, module: Any, drawn: torch.Tensor) -> None:
    module.drawn = drawn.clone() if trainer.is_global_zero else torch.zeros_like(drawn)


def _drawn_by_all(trainer: Trainer, module: Any) -> torch.Tensor:
    drawn = module.drawn.to(trainer.strategy.root_device, copy=True)
    return trainer.strategy.reduce(drawn, reduce_op="sum").cpu()
