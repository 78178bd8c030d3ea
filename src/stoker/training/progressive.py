"""`callbacks=progressive_resizing`: the first steps of training see smaller images."""

from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Le, Lt
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.nn.functional import interpolate

from stoker.errors import UserError


class ProgressiveResizing(Callback):
    """For `share` of the run's steps, each side of a training image is `scale` times as long."""

    def __init__(
        self,
        scale: Annotated[float, Gt(0), Le(1)] = 0.66,
        share: Annotated[float, Ge(0), Lt(1)] = 0.6,
    ) -> None:
        self.scale, self.share = scale, share

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step >= int(self.share * trainer.estimated_stepping_batches):
            return
        images = batch.get("image") if isinstance(batch, dict) else None
        if not (isinstance(images, torch.Tensor) and images.ndim == 4):
            raise UserError(
                "Progressive resizing needs batches with an `image`, and these have none. A probe "
                "trains on features. Set callbacks.progressive_resizing.share=0."
            )
        size = [max(1, round(side * self.scale)) for side in images.shape[2:]]
        small = interpolate(images.float(), size, mode="bilinear", antialias=True)
        batch["image"] = small.to(images.dtype)
