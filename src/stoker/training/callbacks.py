"""The optional callbacks: weight averaging (EMA) and progressive resizing."""

from collections import defaultdict
from itertools import chain
from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Le, Lt
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from stoker.core.errors import UserError
from stoker.core.patches import EXTRA_STATE
from stoker.training.devices import refuse_half_precision
from stoker.training.repeatability import share_buffers


class Ema(WeightAveraging):
    """A callback that validates and saves an exponential moving average (EMA) of the weights.

    Buffers, such as batch norm statistics, are averaged too. `callbacks=ema` selects it.

    Args:
        decay: The weight of the old average in each update. The decay starts lower and rises to
            this value, so that the average also follows a short run.

    Example:
        >>> trainer = Trainer(max_epochs=100, callbacks=[Ema(decay=0.999)])
    """

    def __init__(self, decay: Annotated[float, Gt(0), Lt(1)] = 0.999) -> None:
        super().__init__()
        self.decay = decay

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_half_precision(trainer.precision, "an average of the weights")
        # Move the module first, because the average stays on the device where it is created.
        pl_module.to(trainer.strategy.root_device)
        if stage == "fit":
            pl_module.configure_model()
            self._average_model = _Average(pl_module, self.decay)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        share_buffers(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Extra state, such as the thresholds for multi-label classification, is not averaged.
        extra = {k: v for k, v in checkpoint["state_dict"].items() if k.endswith(EXTRA_STATE)}
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint["state_dict"] |= extra


class _Average(AveragedModel):
    """An `AveragedModel` that counts its updates on the CPU.

    torch's class reads the count from the GPU in every step.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model, use_buffers=True)
        self.decay = decay

    def update_parameters(self, model: nn.Module) -> None:
        groups: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]]
        groups = defaultdict(lambda: ([], []))
        both = (chain(each.parameters(), each.buffers()) for each in (self.module, model))
        for averaged, current in zip(*both, strict=False):
            group = groups[averaged.device, averaged.dtype]
            group[0].append(averaged.detach())
            group[1].append(current.detach().to(averaged.device))
        # The decay starts low. Otherwise the initial weights would dominate a short run's average.
        count = int(self.n_averaged)
        decay = min(self.decay, (1 + count) / (10 + count)) if count else 0.0
        for averages, values in groups.values():
            get_ema_multi_avg_fn(decay)(averages, values, count)
        self.n_averaged += 1


class ProgressiveResizing(Callback):
    """A callback that trains on smaller images in the first part of a run, which is faster.

    Batches must be dicts with an `image`, and the network must accept images of any size.
    Validation and testing always use the full size. `callbacks=progressive_resizing` selects it.

    Args:
        scale: The factor by which the height and the width are multiplied.
        share: The fraction of the run's steps that use the smaller images.

    Example:
        >>> trainer = Trainer(max_epochs=30, callbacks=[ProgressiveResizing(scale=0.5, share=0.6)])
    """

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
        if not (isinstance(images, Tensor) and images.ndim == 4):
            raise UserError(
                "Progressive resizing needs batches with an `image`, but these batches have none. "
                "A linear probe, for example, trains on cached features. Set "
                "callbacks.progressive_resizing.share=0."
            )
        size = [max(1, round(side * self.scale)) for side in images.shape[2:]]
        small = interpolate(images.float(), size, mode="bilinear", antialias=True)
        batch["image"] = small.to(images.dtype)
