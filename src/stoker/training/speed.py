"""How fast training ran, and how much of it was spent waiting for data."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from stoker.loading.loader import Loader


class SpeedMonitor(Callback):
    """Times the training steps, without validation and saving. The loader times the waits."""

    def __init__(self) -> None:
        self.training_s = 0.0
        self._since = 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    on_validation_end = on_train_epoch_start

    def on_train_batch_end(self, *arguments: Any) -> None:
        now = time.perf_counter()
        self.training_s += now - self._since
        self._since = now

    def figures(self, loader: Loader) -> dict[str, float]:
        """The `speed` part of `result.json`."""
        seconds = self.training_s or float("inf")
        return {
            "samples_per_s": loader.samples / seconds,
            "wait_share": loader.waited_s / seconds,
            "first_batch_s": loader.first_batch_s or 0.0,
            "training_s": self.training_s,
        }
