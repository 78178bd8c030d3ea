"""What all the recipes share, which is little."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torchmetrics import Metric

from stoker import DataModule
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.loading import CacheMode, Sampler
from stoker.readers import DataFiles
from stoker.training import full_precision


class RecipeData(DataModule):
    """A recipe gives this a way to `read`. The arguments are those of conf/data/_recipe.yaml."""

    generate: "staticmethod[[Path], None]"  # Writes the sample that stands in for `data.root`.

    def __init__(
        self,
        context: Context,
        inputs: Any,  # What the network expects: how to normalise images, or its tokenizer.
        sampler: Sampler,
        root: str | None = None,
        val_share: Share = 0.1,
        folds: Folds = None,
        fold: Fold = 0,
        cache: CacheMode = "auto",
        cache_dir: str | None = None,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> None:
        super().__init__(context)
        self.inputs, self.sampler, self.root = inputs, sampler, root
        self.reading: dict[str, Any] = {
            "cache": cache,
            "cache_dir": cache_dir,
            "on_error": on_error,
        }
        self.val_share, self.folds, self.fold = val_share, folds, fold

    def setup(self, stage: str | None = None) -> None:
        if self.is_set_up:
            return
        splits = self.read(DataFiles(self.root, self.context, self.generate, **self.reading))
        hold_out(splits, self.val_share, self.folds, self.fold)  # If there is no split `val`.
        self.serve(splits, self.sampler, bucket=True)

    def read(self, files: DataFiles) -> Splits:
        """Each split's samples. The input of `task=predict` or `task=eval` is the split `test`."""
        raise NotImplementedError


class RecipeModule(LightningModule):
    """A recipe gives this a `loss`, a way to `evaluate` a batch, and its `scores`."""

    def __init__(
        self, network: nn.Module, optim: Callable[[nn.Module, int], OptimizerLRSchedulerConfig]
    ) -> None:
        super().__init__()
        self.network, self.optim = network, optim

    def loss(self, batch: Any) -> torch.Tensor:
        raise NotImplementedError

    def evaluate(self, batch: Any, batch_idx: int) -> Any:
        """Update the metrics, and return what the data module's `cards` are to show."""
        raise NotImplementedError

    def scores(self) -> dict[str, torch.Tensor]:
        """Those of a whole split. The ranks have unequal shares of it, so they meet only here."""
        raise NotImplementedError

    def training_step(self, batch: Any) -> torch.Tensor:
        loss, size = self.loss(batch), len(batch["index"])
        self.log("train_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=size)
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        with full_precision(self.device):  # So a score does not depend on the kind of device.
            return self.evaluate(batch, batch_idx)

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        return self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optim(self, int(self.trainer.estimated_stepping_batches))

    def _log_scores(self, split: str) -> None:
        for name, score in self.scores().items():
            # Every rank has the same score by now, so the largest is that score, unrounded.
            score = score.to(self.device)
            self.log(f"{split}_{name}", score, prog_bar=True, sync_dist=True, reduce_fx="max")
        for metric in self.children():
            if isinstance(metric, Metric):
                metric.reset()
