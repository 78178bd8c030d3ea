"""`callbacks=ema`: Lightning's weight averaging, made to suit short runs and several ranks."""

from functools import partial
from typing import Annotated, Any

from annotated_types import Gt, Lt
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import get_ema_multi_avg_fn

from stoker.private import EXTRA_STATE
from stoker.training.precision import refuse_half_precision
from stoker.training.repeatability import share_buffers


class Ema(WeightAveraging):
    """Validates and saves an exponential moving average of the weights."""

    def __init__(self, decay: Annotated[float, Gt(0), Lt(1)] = 0.999) -> None:
        super().__init__(multi_avg_fn=partial(_average, decay))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_half_precision(trainer.precision, "an average of the weights")
        # The average stays on the device that the module is on now.
        super().setup(trainer, pl_module.to(trainer.strategy.root_device), stage)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_epoch_start(trainer, pl_module)
        share_buffers(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # What is no weight, such as the thresholds of tags, is saved as it stands.
        extra = {k: v for k, v in checkpoint["state_dict"].items() if k.endswith(EXTRA_STATE)}
        super().on_save_checkpoint(trainer, pl_module, checkpoint)
        checkpoint["state_dict"] |= extra


def _average(decay: float, averaged: list[Any], current: list[Any], count: Any) -> None:
    """The decay starts low, or a short run's average would mostly be its first weights."""
    get_ema_multi_avg_fn(min(decay, (1 + int(count)) / (10 + int(count))))(averaged, current, count)
