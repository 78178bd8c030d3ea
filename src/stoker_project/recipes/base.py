"""The base classes of the task recipes: a data module that reads files, and a LightningModule."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import nn
from torchmetrics import Metric

from stoker import DataModule, Samples, UserError, fields
from stoker.data import Context, Fold, Folds, Share, Splits, hold_out
from stoker.images import Augment, Channels, Placement, Size, StoreFormat, TypedRange, denormalize
from stoker.loading import CacheMode, Positive, Sampler
from stoker.readers import DataFiles, ImageOptions, empty_splits
from stoker.training import full_precision


class RecipeData(DataModule):
    """The base class of a recipe's data module. A subclass implements `read`.

    The arguments are the keys of conf/data/_recipe.yaml. `inputs` is what the network expects,
    which is the normalisation of its images or its tokenizer.
    """

    # This function writes the small dataset that is used if `data.root` is not set.
    generate: "staticmethod[[Path], None]"

    def __init__(
        self,
        context: Context,
        inputs: Any,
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
        if self.context.new_input and self.context.new_input.place is None:
            splits = empty_splits(self.context, **self.empty_input())
        else:
            splits = self.read(DataFiles(self.root, self.context, self.generate, **self.reading))
            # This does nothing if the data has its own validation split.
            hold_out(splits, self.val_share, self.folds, self.fold)
        self.serve(splits, self.sampler, bucket=True)

    def read(self, files: DataFiles) -> Splits:
        """Return the samples of each split. The `input` of a trained model is the test split."""
        raise NotImplementedError

    def empty_input(self) -> dict[str, fields.Field]:
        """Return the model's input field with no values, for `stoker.load` and `task=export`."""
        raise UserError(
            f"This model cannot be called or exported, because {type(self).__name__} has no "
            "`empty_input` method. Add that method, or pass task=predict input=PATH."
        )


class ImageRecipeData(RecipeData):
    """The base class of an image recipe's data module.

    The arguments are the keys of conf/data/_recipe_images.yaml.
    """

    def __init__(
        self,
        augment: Augment,
        image_size: Size,
        store_size: Positive | Literal["auto"] | None = "auto",
        store_format: StoreFormat = "raw",
        channels: Channels = "auto",
        pixel_range: TypedRange = "auto",
        **shared: Any,
    ) -> None:
        super().__init__(**shared)
        self.augment, self.image_size = augment, image_size
        self.options = ImageOptions(
            image_size=image_size,
            store_size=store_size,
            store_format=store_format,
            channels=channels,
            pixel_range=pixel_range,
        )

    def images(self, paths: list[Path], views: int = 1) -> fields.Image:
        """Return a field that applies `augment.train` in training, and otherwise `augment.val`."""
        return self.options.field(paths, augment=self.augment, inputs=self.inputs, views=views)

    def empty_input(self) -> dict[str, fields.Field]:
        return {"image": self.images([])}

    def picture(self, samples: Samples, index: int) -> tuple[np.ndarray, Placement]:
        """Return a picture of a sample for the report, and the picture's placement."""
        placement = Placement.of(samples, index).scaled_to(512)
        image = placement.resized(samples[index]["image"])
        return denormalize(image[None], self.inputs)[0], placement


class RecipeModule(LightningModule):
    """The base class of a recipe's module. Subclasses implement `loss`, `evaluate` and `scores`."""

    # The names for the scores per class. By default, these are the classes of the data.
    scored_classes: Sequence[str] = ()

    def __init__(
        self, network: nn.Module, optim: Callable[[nn.Module, int], OptimizerLRSchedulerConfig]
    ) -> None:
        super().__init__()
        # `optim` is None if the module was loaded from a checkpoint to score or predict.
        self.network, self.optim = network, optim
        self.class_scores: dict[str, torch.Tensor] = {}

    def loss(self, batch: Any) -> torch.Tensor:
        """Return the training loss of a batch."""
        raise NotImplementedError

    def evaluate(self, batch: Any, batch_idx: int) -> Any:
        """Update the metrics, and return the outputs that the data module's `cards` show."""
        raise NotImplementedError

    def scores(self) -> dict[str, torch.Tensor]:
        """Return the scores of a whole split: scalars, and vectors with one entry per class.

        The ranks have shards of unequal length, so only this method may synchronise them.
        """
        raise NotImplementedError

    @property
    def data(self) -> Any:
        """The recipe's data module."""
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def scored_samples(self) -> Samples:
        """The samples of the split that is being scored. A batch's `index` refers to them."""
        return self.data.splits["test" if self.trainer.testing else "val"]

    def training_step(self, batch: Any) -> torch.Tensor:
        loss, size = self.loss(batch), len(batch["index"])
        self.log(
            "train_loss",
            loss,
            prog_bar=True,
            on_step=False,
            on_epoch=True,
            sync_dist=True,
            batch_size=size,
        )
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        # Scores are computed in float32, so that they do not depend on the device.
        with full_precision(self.device):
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
        scores = self.scores()
        # A vector named `class_f1` becomes the column `f1`, so a scalar can have that name too.
        vectors = {name.removeprefix("class_"): each for name, each in scores.items() if each.ndim}
        self.class_scores = {name: each.cpu() for name, each in vectors.items()}
        for name, score in scores.items():
            if score.ndim:
                continue
            # Every rank has the same score by now, so the largest is that score, unrounded.
            score = score.to(self.device)
            self.log(f"{split}_{name}", score, prog_bar=True, sync_dist=True, reduce_fx="max")
        for metric in self.children():
            if isinstance(metric, Metric):
                metric.reset()
