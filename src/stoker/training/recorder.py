"""Record the model's prediction for each evaluated sample, and one example batch."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.reports.page import Card
from stoker.reports.predictions import MAX_COLUMNS
from stoker.samples.batch import Batch, map_tensors
from stoker.training.batches import class_numbers, targets_of
from stoker.training.datamodule import DataModule
from stoker.training.devices import from_every_rank
from stoker.training.protocols import ShowsSamples, kind_learnt_by
from stoker.training.scores import predictions_of, with_all_digits

SHOWN = 12
# The keys are the field names of `Predictions`.
Columns = dict[str, Any]


class Recorder(Callback):
    """A callback that records per-sample predictions and an example batch for the reports.

    Predictions are recorded only if the module declares its kind of target, and the loader comes
    from a `stoker.DataModule`.
    """

    def __init__(self) -> None:
        self.first_batch: Any = None
        self.first_split = ""
        # The data module's report cards, under the keys "best", "val" and "test".
        self.cards: dict[str, list[Card]] = {}
        self._passes: dict[str, list[Columns] | None] = {}
        self._batches: list[Columns] | None = None

    def keep_as_best(self) -> None:
        """Keep the results of the latest validation as the results of the best weights."""
        self._passes["best"] = self._passes.get("val")
        self.cards["best"] = self.cards.get("val", [])

    def columns(self, name: str) -> Columns | None:
        """Gather the predictions of the "best" validation, the latest "val", or the "test".

        Every rank must call this method.
        """
        shares = from_every_rank(self._passes.get(name))
        if None in shares or not (batches := [batch for share in shares for batch in share]):
            return None
        joined = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        order = np.argsort(joined["rows"])
        return {key: values[order] for key, values in joined.items()}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, index: int
    ) -> None:
        self._keep_if_first(batch, "train")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        data = trainer.datamodule  # type: ignore[attr-defined]
        is_ours = isinstance(data, DataModule) and hasattr(loader, "plan")
        is_known = kind_learnt_by(pl_module) and is_ours
        self._batches = [] if is_known else None
        self._steps = loader.plan.steps(0) if is_known else iter(())
        self._shower = data if isinstance(data, ShowsSamples) and trainer.is_global_zero else None
        self.cards["test" if trainer.testing else "val"] = []

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *others: Any
    ) -> None:
        split = "test" if trainer.testing else "val"
        self._keep_if_first(batch, split)
        if self._shower and (room := SHOWN - len(self.cards[split])):
            self.cards[split] += islice(self._shower.cards(split, batch, outputs), room)
        if self._batches is None or not torch.is_tensor(outputs) or outputs.ndim != 2:
            self._batches = None
            return
        rows = batch["index"] if isinstance(batch, Batch) else torch.tensor(next(self._steps).rows)
        try:
            columns = _columns(str(kind_learnt_by(pl_module)), outputs, targets_of(batch))
            self._batches.append({"rows": rows.clone(), **columns})
        # A subclass may use a custom type of batch.
        except (UserError, AttributeError, RuntimeError) as error:
            log.debug("The samples' scores are not kept.", exc_info=error)
            self._batches = None

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        on_host = map_tensors(self._batches, lambda tensor: tensor.numpy(force=True))
        self._passes["test" if trainer.testing else "val"] = on_host

    on_validation_start = on_test_start
    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]
    on_validation_end = on_test_end

    def _keep_if_first(self, batch: Any, split: str) -> None:
        if not self.first_split:
            some = map_tensors(
                batch, lambda t: t[:SHOWN].detach().to("cpu", copy=True) if t.ndim else t
            )
            self.first_batch, self.first_split = some, split


def _columns(kind: str, outputs: torch.Tensor, targets: torch.Tensor) -> Columns:
    scores = predictions_of(kind, outputs)
    if kind == "values":
        return {"scores": scores, "truth": with_all_digits(targets).reshape(outputs.shape).clone()}
    if kind == "tags":
        return {"scores": scores, "truth": targets.bool()}
    labels = class_numbers(targets).clone()
    best, guesses = scores.max(dim=1)
    return {
        "scores": scores if scores.shape[1] <= MAX_COLUMNS else scores.new_empty(len(scores), 0),
        "truth": labels,
        "guesses": guesses,
        "guess_scores": best,
        "label_scores": scores.gather(1, labels[:, None])[:, 0],
    }
