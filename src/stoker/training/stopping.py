"""Stop a run early: on a signal, on a NaN loss, or when a metric stops improving."""

import math
import signal
import threading
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from stoker.core.console import say
from stoker.core.errors import UserError


class Stopped(Exception):
    """The exception that ends a run after a signal, once the checkpoint has been saved."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number


class StopSignals:
    """A handler that records Ctrl-C and SIGTERM, so that the run can stop between two steps."""

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            # Replace Lightning's handlers. Its SIGTERM handler exits with 0, and can hang under
            # DDP.
            self._before = {
                n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)
            }

    def restore(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


class LossWatch:
    """A detector of NaN and infinite losses.

    It does not wait for the GPU, so it may report a bad loss a few steps late.
    """

    def __init__(self) -> None:
        self._total: torch.Tensor | None = None
        self._seen = torch.zeros(())

    def add(self, loss: torch.Tensor) -> None:
        if self._total is None:
            self._total = torch.zeros((), device=loss.device)
            self._seen = torch.zeros((), pin_memory=loss.is_cuda)
        # The total stays zero until a loss is NaN or infinite.
        self._total += loss.detach().sum() * 0
        self._seen.copy_(self._total, non_blocking=loss.is_cuda)

    def went_wrong(self) -> bool:
        return bool(self._seen.isnan())

    def is_sound(self, module: torch.nn.Module) -> bool:
        """Return True if all losses so far and all weights are finite.

        This method waits for the GPU, so call it only before saving a checkpoint.
        """
        weights = [p.detach().abs().amax() for p in module.parameters() if p.numel()]
        values = weights if self._total is None else [*weights, self._total]
        return bool(torch.stack([value.float().cpu() for value in values]).isfinite().all())


class EarlyStop(EarlyStopping):
    """A callback that stops training when a metric stops improving (`callbacks=early_stopping`).

    Unlike Lightning's `EarlyStopping`, it ignores a validation in which the metric is NaN.

    Args:
        metric: The name of the logged metric to monitor.
        mode: "min" if lower is better, or "max" if higher is better.
        patience: The number of validations without improvement after which training stops.
        min_delta: The smallest change that counts as an improvement.

    Example:
        >>> trainer = Trainer(callbacks=[EarlyStop("val_loss", "min", patience=5)])
    """

    def __init__(
        self,
        metric: str,
        mode: Literal["min", "max"],
        patience: Annotated[int, Ge(1)] = 3,
        min_delta: Annotated[float, Ge(0)] = 0.0,
    ) -> None:
        super().__init__(metric, min_delta, patience, mode=mode)
        self._restarted: dict[str, Any] = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the state, but keep the current `patience`, which a resumed run may change."""
        super().load_state_dict(state_dict | {"patience": self.patience} | self._restarted)

    def restart_from(self, metrics: dict[str, float]) -> None:
        """Replace the best score with its value in `metrics`, and reset the wait count.

        The run calls this before a resume if validation has changed, because the old best score is
        no longer comparable.
        """
        if self.monitor in metrics:
            self._restarted = {"best_score": torch.tensor(metrics[self.monitor]), "wait_count": 0}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        validates = trainer.enable_validation and any(trainer.num_val_batches)
        if not validates and not self.monitor.startswith("train"):
            raise UserError(
                "Early stopping needs validation, and this run has none. Give it a validation "
                "split, or pass callbacks=[]."
            )
        # The run may already have stopped early before it was resumed.
        trainer.should_stop |= self.wait_count >= self.patience

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_score(trainer):
            super().on_validation_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_score(trainer):
            super().on_train_epoch_end(trainer, pl_module)

    def _has_score(self, trainer: Trainer) -> bool:
        """Return False if the metric is NaN, since an undefined metric is no reason to stop.

        A metric that is not logged at all returns True, so that Lightning reports the error.
        """
        return not math.isnan(trainer.callback_metrics.get(self.monitor, 0))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.wait_count >= self.patience:
            say(
                "stopped", f"early: {self.monitor} did not improve in {self.wait_count} validations"
            )
