"""When `best.ckpt` and `last.ckpt` are saved, and how a run stops and goes on between steps."""

import math
import time
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from stoker.errors import UserError, did_you_mean
from stoker.training.progress import logged_since
from stoker.training.stopping import LossWatch, Stopped, StopSignals


class Checkpoints(Checkpoint):
    def __init__(
        self, folder: Path, metric: str, mode: Literal["min", "max"], minutes: float
    ) -> None:
        self.folder, self.metric, self.sign = folder, metric, 1 if mode == "max" else -1
        self.interval_s = 60 * minutes
        self.best_metrics: dict[str, float] = {}
        self.best_epoch: int | None = None  # From 1.
        self.signals, self._losses = StopSignals(), LossWatch()
        self._stop, self._saved_at = 0, 0.0
        self._shared_on: torch.device | None = None
        self._before: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"best_metrics": self.best_metrics, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A resumed run takes these from `best.ckpt`, and not from what `last.ckpt` says of it."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen()
        self._saved_at = time.monotonic()
        self._shared_on = trainer.strategy.root_device if trainer.world_size > 1 else None
        loop = trainer.fit_loop
        epochs: Any = loop.epoch_progress
        if epochs.current.processed == epochs.current.started:
            # If max_steps is set, Lightning takes the end of an epoch for its middle.
            epochs.current.completed = epochs.total.completed = epochs.current.processed
            for part in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                part._restarting = False
                part.reset_restart_stage()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stop:  # The last epoch has been saved, and by now also logged.
            raise Stopped(self._stop)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if outputs and "loss" in outputs:
            self._losses.add(outputs["loss"])
        if 0 <= trainer.max_steps <= trainer.global_step:
            trainer.should_stop = True  # Or a run that ends in mid-epoch would never validate.
        ends_epoch = trainer.should_stop or index + 1 >= trainer.num_training_batches
        if ends_epoch or (index + 1) % trainer.accumulate_grad_batches:
            return  # Half-summed gradients are in no checkpoint.
        is_due = time.monotonic() - self._saved_at >= self.interval_s
        stop, save, is_nan = self._agree(self.signals.received, is_due, self._losses.went_wrong())
        if stop or save or is_nan:
            self._save(trainer, "last")
        if stop:
            raise Stopped(stop)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)
        if not self.metric.startswith("train"):  # It may be one that each training step logs.
            self._before.pop(self.metric, None)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        # Training's epoch metrics are not computed yet: any that are here are the last epoch's.
        own = logged_since(self._before, trainer)
        logged = trainer.strategy.broadcast(own)
        if self.metric not in logged:
            raise UserError(
                f"monitor.metric={self.metric} is not logged in validation, which logs "
                f"{', '.join(logged) or 'nothing'}.{did_you_mean(self.metric, logged)}"
            )
        record = self.sign * self.best_metrics.get(self.metric, -self.sign * math.inf)
        if self.sign * logged[self.metric] >= record:  # Of two that tie, the later has learnt more.
            self.best_metrics, self.best_epoch = logged, trainer.current_epoch + 1
            self._save(trainer, "best")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_epoch is None:  # With nothing to choose by, the latest weights are the best.
            self._save(trainer, "best")
        self._save(trainer, "last")
        [self._stop] = self._agree(self.signals.received)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.restore()
        if self._stop:
            raise Stopped(self._stop)

    def on_exception(self, *arguments: Any, **keywords: Any) -> None:
        self.signals.restore()

    def _save(self, trainer: Trainer, name: str) -> None:
        if self._agree(not self._losses.is_sound(trainer.lightning_module))[0]:
            raise UserError(
                f"The loss or the weights turned NaN or infinite by step {trainer.global_step}. "
                "Earlier checkpoints are untouched. Lower optim.lr, set trainer.precision=32-true "
                "or trainer.gradient_clip_val=1, or run task=doctor to check the data."
            )
        trainer.save_checkpoint(self.folder / f"{name}.ckpt", weights_only=False)
        self._saved_at = time.monotonic()

    def _agree(self, *values: int) -> list[int]:
        """The largest of each value over the ranks, so that they all act alike.

        This waits for the GPU, as Lightning does in each step anyway. A gloo group beside NCCL's
        would not, but binds to the host name's address, which other nodes often cannot reach.
        """
        if self._shared_on is None:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64, device=self._shared_on)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()
