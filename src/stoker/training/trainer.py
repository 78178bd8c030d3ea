"""Build Lightning's Trainer, with one progress bar and an otherwise quiet console."""

import logging
import math
import os
import re
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.plugins.layer_sync import LayerSync
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from stoker.core.errors import UserError
from stoker.core.patches import (
    compile_error,
    keep_attributes_when_converting,
    skip_idle_hooks,
    trace_all_threads,
)
from stoker.samples.batch import Batch
from stoker.training.adapters import SyncBatchNorm
from stoker.training.checkpoints import WholeCheckpointIO
from stoker.training.devices import (
    auto_precision,
    device_count,
    device_type,
    named_devices,
    refuse_if_absent,
    refuse_if_unusable,
)
from stoker.training.plain_data import Data
from stoker.training.progress import RunBar

_QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "callbacks": (),
    "profiler": None,
}
_HARMLESS = [
    # Stoker's loader resumes from the Trainer's position in the epoch.
    "You're resuming from a checkpoint that ended before",
    "Be aware that when using `ckpt_path`",
    # Checkpoints leave out hyperparameters that are modules.
    "Attribute '.*' is an instance of `nn.Module`",
    # Stoker calls this hook on both the data module and the module.
    "You have overridden `on_after_batch_transfer` in ",
    # The run's speed verdict says whether more workers would help.
    "The '.*_dataloader' does not have many workers",
    # A rank's shard of a small split may be empty.
    "The ``compute`` method of metric .* was called before",
    "Using DistributedSampler with the dataloaders",
    # The batch norm layers of a frozen backbone are in eval mode on purpose.
    "Found .* module.* in eval mode at the start of training",
    "Grad strides do not match bucket view strides",
    "The number of training batches .* is smaller than the logging interval",
    "`isinstance\\(treespec, LeafSpec\\)` is deprecated",
    "Precision .* is not supported by the model summary",
    "You defined a `validation_step` but have no",
    "You passed in a `val_dataloader` but have no",
    # A run may have no validation split.
    "Total length of `list` across ranks is zero",
]


class _Trainer(Trainer):
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the Trainer as None.

        If a `collate_fn` is a method of a data module, everything that the data module refers to is
        pickled for each worker, including the Trainer.
        """
        return type(None), ()


def make_trainer(
    options: dict[str, Any], run_dir: Path, callbacks: list[Callback], alone: bool = False
) -> Trainer:
    """Build a Trainer from the `trainer.*` keys. With `alone`, it ignores any other ranks."""
    options = {
        "default_root_dir": run_dir,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **options,
    }
    options["callbacks"] = [*callbacks, *options.get("callbacks", ())]
    options |= _ranks(options, 1 if alone else int(os.environ.get("WORLD_SIZE", 1)))
    has_bar = any(isinstance(callback, ProgressBar) for callback in options["callbacks"])
    if options.get("enable_progress_bar", True) and not has_bar:
        options["callbacks"].append(RunBar())
    if options["precision"] == "auto":
        options["precision"] = auto_precision(device_type(options["accelerator"]))
    if options["profiler"] in (True, "pytorch"):
        options["profiler"] = _tracer(run_dir)
    if options["max_epochs"] is None:
        options["max_epochs"] = -1
    if options["max_epochs"] < 0 and options["max_steps"] < 0:
        raise UserError(
            "The learning rate schedule needs an end. Set trainer.max_epochs or trainer.max_steps."
        )
    for limit in ("max_epochs", "max_steps"):
        if options[limit] == 0:
            raise UserError(f"trainer.{limit}=0 would train nothing. Make it 1 or more.")
    refuse_if_absent(options["accelerator"])
    try:
        trainer = _Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"The trainer.* settings are not valid: {error}") from error
    refuse_if_unusable(trainer.strategy.root_device)
    # A `Batch` carries its seed as an attribute, which a precision conversion must keep.
    keep_attributes_when_converting(trainer.precision_plugin, Batch)
    built_in = [c for c in options["callbacks"] if type(c).__module__.startswith("stoker.")]
    skip_idle_hooks(built_in)
    return trainer


def scoring_trainer(options: dict[str, Any], run_dir: Path) -> Trainer:
    """Build a Trainer that has the run's devices and batch limits, and logs and saves nothing."""
    # Turn inference mode off, as it is for validation during training.
    return make_trainer(options | _QUIET | {"inference_mode": False}, run_dir, [])


def one_device_trainer(options: dict[str, Any], callbacks: Iterable[Callback] = ()) -> Trainer:
    """Build a Trainer that uses only the run's first device, and logs and saves nothing."""
    first = (named_devices(options["devices"]) or [])[:1] or 1
    alone = {"devices": first, "num_nodes": 1, "strategy": "auto", "sync_batchnorm": False}
    return make_trainer(options | _QUIET | alone, Path(), list(callbacks), alone=True)


def _ranks(options: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Return the Trainer arguments for this number of ranks.

    The ranks are already running, so Lightning must not start processes or detect SLURM.
    """
    plugins = [WholeCheckpointIO(), *(options.get("plugins") or ())]
    if ranks == 1:
        strategy = "auto" if options["strategy"] == "ddp" else options["strategy"]
        return {"plugins": [*plugins, LightningEnvironment()], "strategy": strategy}
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    asked = device_count(options["accelerator"], options["devices"])
    strategy = options["strategy"]
    if isinstance(strategy, str):
        strategy = re.sub(r"^auto$|^ddp_(spawn|fork|notebook)", "ddp", strategy)
    named = named_devices(options["devices"])
    is_left_out = not named and (asked == 1 or options["devices"] in ("auto", -1, "-1"))
    if asked != here and not is_left_out:
        raise UserError(
            f"trainer.devices={options['devices']}, but the launcher started {here} processes on "
            "this node. Make them agree, or leave trainer.devices out."
        )
    if options.get("sync_batchnorm") and not any(isinstance(p, LayerSync) for p in plugins):
        plugins.append(SyncBatchNorm())
    return {
        "plugins": [*plugins, TorchElasticEnvironment()],
        "devices": named or here,
        "num_nodes": ranks // here,
        "strategy": strategy,
    }


def _tracer(run_dir: Path) -> PyTorchProfiler:
    """Return a profiler that traces a few steps, with the loader's threads if torch allows."""
    return PyTorchProfiler(run_dir, "profile", **trace_all_threads())


def limit_note(trainer: Trainer, data: Data, split: str) -> str:
    """Return a warning if `trainer.limit_*_batches` left part of a split unscored, or else ""."""
    scored = sum(getattr(trainer, f"num_{split}_batches"))
    with suppress(TypeError):  # A loader may have no length.
        if 0 < scored < (whole := sum(map(len, data.loaders_of(split)))):
            return (
                f"These scores cover only {scored:,} of the {whole:,} {split} batches "
                f"(trainer.limit_{split}_batches), so they do not measure the model."
            )
    return ""


def planned_epochs(trainer: Trainer, batches: int) -> int:
    """Return the number of epochs that the run will start, given the batches per epoch."""
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    steps = max(1, math.ceil(batches / trainer.accumulate_grad_batches))
    limits = [trainer.max_epochs or -1, math.ceil(trainer.max_steps / steps)]
    return min(epochs for epochs in limits if epochs > 0)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners, and turn its exits into the exceptions that caused them."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Profilers print their reports at the INFO level.
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    on_interrupt = signal.getsignal(signal.SIGINT)
    with warnings.catch_warnings():
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        try:
            yield
        except MisconfigurationException as error:
            raise UserError(f"Lightning refused the settings: {error}") from error
        except compile_error() as error:
            raise UserError(
                f"torch.compile failed: {getattr(error, 'inner_exception', error)}\nIt needs a C++ "
                "compiler for a CPU, and Triton for a GPU. Install that, or pass compile=false."
            ) from error
        # Lightning's exception would exit with status 0.
        except SIGTERMException:
            raise SystemExit(143) from None
        except SystemExit as exit:
            if not isinstance(exit.__context__, KeyboardInterrupt):
                raise
            # Restore the handler, because Lightning leaves SIGINT ignored.
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
