"""How fast training ran, and how much of it was spent waiting for data."""

import time
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer


class SpeedMonitor(Callback):
    """Times the training steps, without validation and saving. The loader times the waits."""

    def __init__(self) -> None:
        self.steps_s = array("f")
        self._since = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    on_train_epoch_start = on_validation_end = on_train_start

    def on_train_batch_end(self, *arguments: Any) -> None:
        now = time.perf_counter()
        self.steps_s.append(now - self._since)
        self._since = now

    def figures(self, loader: Any, ranks: int) -> dict[str, float]:
        """The `speed` part of `result.json`. `loader` has counted this rank's samples and waits."""
        training_s = sum(self.steps_s)
        seconds = training_s or float("inf")
        return {
            "samples_per_s": loader.samples * ranks / seconds,
            "wait_share": loader.waited_s / seconds,
            "first_batch_s": loader.first_batch_s or 0.0,
            "training_s": training_s,
            "noise": relative_error(self.steps_s),
        }


def relative_error(values: Sequence[float]) -> float:
    """The standard error of a mean, as a share of it. Blocks take a host's drift into account."""
    if len(values) < 2:
        return 0.0
    means = [block.mean() for block in np.array_split(np.asarray(values), min(8, len(values)))]
    return float(np.std(means, ddof=1) / np.sqrt(len(means)) / np.mean(means))
