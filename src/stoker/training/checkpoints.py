"""Save `best.ckpt` and `last.ckpt` atomically, and stop and resume a run between two steps."""

import math
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn

from stoker.core.console import as_command
from stoker.core.errors import UserError, did_you_mean, some_of
from stoker.core.patches import end_restart, is_between_epochs, start_epoch_afresh
from stoker.core.paths import reason, write_whole
from stoker.core.secrets import cleaned
from stoker.training.progress import EpochLog, logged_since
from stoker.training.stopping import LossWatch, Stopped, StopSignals

FORMAT_VERSION = 5
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")

_VALIDATION_LOSS = re.compile(r"val(id|idation)?[_/]loss|loss[_/]val(id|idation)?")


class WholeCheckpointIO(TorchCheckpointIO):
    """A plugin that saves checkpoints atomically, and checks that they can be loaded safely.

    Lightning's default goes through the temp folder, so it is not atomic across disks.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        # `save_hyperparameters` also keeps networks and partials. Drop them, because they can be
        # rebuilt from the config.
        for key in checkpoint.keys() & _HYPERPARAMETERS:
            plain = {k: v for k, v in dict(checkpoint[key]).items() if _is_plain(v)}
            checkpoint[key] = cleaned(plain)
        save_checkpoint(checkpoint, Path(path))
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise UserError(
                f"{path} holds {some_of(sorted(unsafe), 5)}, and so cannot be opened safely. Store "
                "only tensors and plain Python values in `state_dict` and `on_save_checkpoint`."
            )


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write a checkpoint atomically. On failure, the error says how to continue the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Remove the drafts that a killed process left behind.
        for draft in path.parent.glob(".*.draft"):
            with suppress(OSError):
                draft.unlink()
        with write_whole(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch may wrap the OSError in a RuntimeError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        folder = path.parent.parent
        if path.with_name("last.ckpt").exists():
            way_on = f"continue with {as_command([f'resume={folder}'])}"
        else:
            added = as_command([f"run_dir={folder}", "resume=auto"])
            way_on = f"run the same command again, with {added}"
        raise UserError(
            f"{path} cannot be saved: {reason(cause)}. Any earlier checkpoint is intact. Free "
            f"some disk space, or close any program that has the file open. Then {way_on}"
        ) from error


class Provenance(Callback):
    """A callback that adds run metadata to each checkpoint, for use without the run folder."""

    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        self.samples: dict[str, Any] = {}

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["run"] = {"format_version": FORMAT_VERSION, **self.facts}
        checkpoint["samples"] = self.samples


class Checkpoints(Checkpoint):
    """A callback that saves `last.ckpt` and `best.ckpt`.

    It saves `last.ckpt` after each epoch and on a timer. It saves `best.ckpt` whenever `metric`
    equals or beats its best value. If `metric` is None, the validation loss is used.

    It also ends each epoch of `history`, because Lightning calls only checkpoint callbacks after
    the module's `on_train_epoch_end`.
    """

    enabled = True
    interval_s = math.inf

    def __init__(
        self, folder: Path, metric: str | None, mode: Literal["min", "max"], history: EpochLog
    ) -> None:
        self.folder, self.history = folder, history
        self.watch(metric, mode)
        self.on_best: Callable[[], None] = lambda: None
        self.best_metrics: dict[str, float] = {}
        # The best epoch is counted from 1.
        self.best_epoch: int | None = None
        self.signals, self._losses = StopSignals(), LossWatch()
        self._stop, self._saved_at = 0, 0.0
        self._shared_on: torch.device | None = None
        self._before: dict[str, Any] = {}
        # The metrics that this epoch's validation logged.
        self._validated: dict[str, float] | None = None

    @property
    def best_model_path(self) -> str:
        """The path of `best.ckpt`, which Lightning reads for `ckpt_path="best"`."""
        return str(self.folder / "best.ckpt")

    def watch(self, metric: str | None, mode: str) -> None:
        self.metric, self.sign = metric, 1 if mode == "max" else -1
        self.history.monitored = metric or ""

    def monitored(self, logged: Iterable[str]) -> str | None:
        """Return the metric that selects the best checkpoint, given the names that are logged."""
        return self.metric or next(filter(_VALIDATION_LOSS.fullmatch, logged), None)

    def why_no_best(self, logged: dict[str, float]) -> str:
        """Return the reason why the final weights are used in place of a best checkpoint."""
        if not self.enabled:
            return "checkpoints are off"
        if (metric := self.monitored(logged)) in logged:
            return f"{metric} does not exist for these samples"
        return "nothing was validated" if self.metric else "monitor.metric is not set"

    def make_room_for(self, callbacks: Iterable[Callback]) -> None:
        """Move any `ModelCheckpoint` to a subfolder, so that it cannot overwrite `last.ckpt`."""
        for callback in callbacks:
            if isinstance(callback, ModelCheckpoint):
                if not self.enabled:
                    raise UserError(
                        "trainer.enable_checkpointing=false, and there is a ModelCheckpoint among "
                        "the callbacks. Remove one of the two."
                    )
                if not callback.dirpath or Path(callback.dirpath) == self.folder.resolve():
                    callback.dirpath = str(self.folder / "lightning")

    def state_dict(self) -> dict[str, Any]:
        return {"best_metrics": self.best_metrics, "best_epoch": self.best_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing. A resumed run reads this state from `best.ckpt`, not from `last.ckpt`."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.listen()
        self._saved_at = time.monotonic()
        self._shared_on = trainer.strategy.root_device if trainer.world_size > 1 else None
        if is_between_epochs(trainer.fit_loop):
            start_epoch_afresh(trainer.fit_loop)
            self._repeat_plateau_step(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Stop only now, when the previous epoch has been both saved and logged.
        if self._stop:
            raise Stopped(self._stop)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if outputs and "loss" in outputs:
            self._losses.add(outputs["loss"])
        if 0 <= trainer.max_steps <= trainer.global_step:
            # Without this, a run that ends in mid-epoch would never validate.
            trainer.should_stop = True
        ends_epoch = trainer.should_stop or index + 1 >= trainer.num_training_batches
        if ends_epoch or (index + 1) % trainer.accumulate_grad_batches:
            # Do not save during gradient accumulation, because checkpoints store no gradients.
            return
        is_due = time.monotonic() - self._saved_at >= self.interval_s
        stop, save, is_nan = self._agree(self.signals.received, is_due, self._losses.went_wrong())
        if stop or save or is_nan:
            self._save(trainer, "last")
        if stop:
            raise Stopped(stop)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == TrainerFn.FITTING and not trainer.sanity_checking:
            # This epoch's training metrics are not computed yet, so leave out the previous epoch's.
            self._validated = trainer.strategy.broadcast(logged_since(self._before, trainer))
            self._save_if_best(trainer, self._validated or {})

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        end_restart(trainer.fit_loop)
        logged = trainer.strategy.broadcast(self.history.end_epoch(trainer))
        validated, self._validated = self._validated, None
        if self.metric and self.metric not in logged and validated is not None:
            raise UserError(
                f"monitor.metric={self.metric} is not logged. The module logs "
                f"{', '.join(logged) or 'nothing'}.{did_you_mean(self.metric, logged)}"
            )
        # The monitored metric may be a training metric.
        if self.monitored(logged) not in (validated or {}):
            self._save_if_best(trainer, logged)
        # With no metric to choose by, the latest weights count as the best.
        if self.best_epoch is None:
            self._save(trainer, "best")
        self._save(trainer, "last")
        [self._stop] = self._agree(self.signals.received)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.signals.restore()
        if self._stop:
            raise Stopped(self._stop)

    def on_exception(self, *arguments: Any, **keywords: Any) -> None:
        self.signals.restore()

    def _save_if_best(self, trainer: Trainer, logged: dict[str, float]) -> None:
        metric = self.monitored(logged)
        if self.enabled and metric in logged:
            record = self.sign * self.best_metrics.get(metric, -self.sign * math.inf)
            # On a tie, prefer the later checkpoint, which has trained for longer.
            if self.sign * logged[metric] >= record:
                self.best_metrics, self.best_epoch = logged, trainer.current_epoch + 1
                self._save(trainer, "best")

    def _repeat_plateau_step(self, trainer: Trainer, module: LightningModule) -> None:
        """Repeat the step of `ReduceLROnPlateau` that a resume would otherwise lose.

        Lightning takes that step after the epoch's checkpoint has been saved.
        """
        metrics = self.history.metrics_at(None)
        for config in trainer.lr_scheduler_configs if module.automatic_optimization else ():
            is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
            if config.reduce_on_plateau and is_due and config.monitor in metrics:
                module.lr_scheduler_step(config.scheduler, metrics[config.monitor])

    def _save(self, trainer: Trainer, name: str) -> None:
        if self._agree(not self._losses.is_sound(trainer.lightning_module))[0]:
            raise UserError(
                f"The loss or the weights turned NaN or infinite by step {trainer.global_step}. "
                "Earlier checkpoints are untouched. Lower optim.lr, set trainer.precision=32-true "
                "or trainer.gradient_clip_val=1, or run task=doctor to check the data."
            )
        if self.enabled:
            trainer.save_checkpoint(self.folder / f"{name}.ckpt", weights_only=False)
        if name == "best":
            self.on_best()
        self._saved_at = time.monotonic()

    def _agree(self, *values: int) -> list[int]:
        """Return the maximum of each value over all ranks, so that every rank acts in the same way.

        This waits for the GPU, as Lightning already does in each step. A gloo group beside the NCCL
        group would not wait. However, gloo binds to the address of the host name, which other nodes
        often cannot reach.
        """
        if self._shared_on is None:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64, device=self._shared_on)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()
