"""One progress bar for the whole run, and one line for each epoch."""

import math
import re
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from stoker.core.console import figure, progress_bar, say


def logged_since(before: dict[str, Any], trainer: Trainer) -> dict[str, float]:
    """Return the metrics that were logged after `before` was copied from `callback_metrics`.

    Lightning never removes old metrics from `callback_metrics`.
    """
    now = sorted(trainer.callback_metrics.items())
    return {name: float(value) for name, value in now if value is not before.get(name)}


def _total_batches(trainer: Trainer) -> int | None:
    """Return the number of training batches in the whole run, or None if the number is unknown."""
    totals = []
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        totals.append(trainer.max_epochs * trainer.num_training_batches)
    if trainer.max_steps >= 0:
        totals.append(trainer.max_steps * trainer.accumulate_grad_batches)
    return int(min(totals)) if min(totals) < math.inf else None


class RunBar(ProgressBar):
    """A single progress bar for all epochs, which shows the time left."""

    _bar: tqdm | None = None
    _loss_shown_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total, done = _total_batches(trainer), trainer.fit_loop.total_batch_idx + 1
        self._bar = progress_bar("training", total, initial=done, unit="batch", smoothing=0.02)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *arguments: Any
    ) -> None:
        if self._bar is None or self._bar.disable:
            return
        # Reading the loss waits for the GPU, so it is done rarely.
        if outputs and "loss" in outputs and time.monotonic() - self._loss_shown_at > 5:
            loss = float(outputs["loss"]) * trainer.accumulate_grad_batches
            self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            self._loss_shown_at = time.monotonic()
        self._bar.update()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = sum(trainer.num_test_batches)
        self._bar = progress_bar("testing", int(total) if total < math.inf else None, unit="batch")

    def on_test_batch_end(self, *arguments: Any, **keywords: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_train_end(self, *arguments: Any, **keywords: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    on_test_end = on_exception = on_train_end

    def disable(self) -> None:
        """Do nothing. Lightning calls this on all ranks but the first, where bars are hidden."""

    enable = disable


class EpochLog(Callback):
    """A callback that records each epoch's metrics and prints them on one line.

    The line includes the time left, because the progress bar is not always visible.
    """

    def __init__(self, monitored: str | None) -> None:
        self.epochs: list[dict[str, float]] = []
        self.monitored, self._marked = monitored or "", set[str]()
        self._batches = 0
        self._before: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "marked": sorted(self._marked)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epochs, self._marked = state_dict["epochs"], set(state_dict["marked"])

    def metrics_at(self, epoch: int | None) -> dict[str, float]:
        """Return the metrics of an epoch, counted from 1. None means the latest epoch."""
        epoch = epoch or len(self.epochs)
        return self.epochs[epoch - 1] if 0 < epoch <= len(self.epochs) else {}

    def main(self, metrics: dict[str, float]) -> dict[str, float]:
        """Select the monitored metric and the metrics that were logged with `prog_bar=True`.

        If no metric was logged with `prog_bar=True`, all metrics are returned.
        """
        shown = {_quantity(name) for name in (*self._marked, self.monitored)}
        return {k: v for k, v in metrics.items() if not self._marked or _quantity(k) in shown}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._batches += 1

    def end_epoch(self, trainer: Trainer) -> dict[str, float]:
        """Record, print and return the metrics that were logged in this epoch."""
        metrics = logged_since(self._before, trainer)
        # Add empty entries for the epochs that the checkpoint did not record.
        while len(self.epochs) < trainer.current_epoch:
            self.epochs.append({})
        self.epochs.append(metrics)
        self._marked |= trainer.progress_bar_metrics.keys()
        pace = (time.monotonic() - self._started) / max(1, self._batches)
        left = pace * ((_total_batches(trainer) or 0) - trainer.fit_loop.total_batch_idx - 1)
        line = "  ".join(f"{name} {figure(value)}" for name, value in self.main(metrics).items())
        line += f"  ({tqdm.format_interval(left)} left)" if left >= 1 else ""
        say(f"epoch {trainer.current_epoch + 1}", line)
        return metrics


def _quantity(metric: str) -> str:
    return re.sub(r"^(train|val|test)[_/]", "", metric)
