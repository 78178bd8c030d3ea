"""`task=lr_find`: run a learning rate range test."""

import io
import math
import sys
import tempfile
from contextlib import closing, redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import seed_everything
from lightning.pytorch.tuner import Tuner
from omegaconf import DictConfig

from stoker.core.console import log, say
from stoker.core.errors import UserError
from stoker.reports.files import Reports, write_columns, write_reports
from stoker.reports.plots import plot_rates
from stoker.runs import build
from stoker.runs.folder import save_finished
from stoker.runs.starting import network_for, start_from
from stoker.runs.stored import StoredRun, named_checkpoint
from stoker.training.finetune import Probe
from stoker.training.plain_data import Data
from stoker.training.trainer import one_device_trainer, quiet_lightning

LOWEST, HIGHEST = 1e-7, 10.0
# Lightning reports a moving average of the loss, with this decay.
BETA = 0.98


@quiet_lightning()
def run_lr_find(cfg: DictConfig, run_dir: Path) -> dict[str, Any]:
    """Train briefly at a rising learning rate, plot the loss, and suggest a learning rate.

    This is `task=lr_find`. The suggestion is a tenth of the learning rate at which the loss was
    lowest. There is no suggestion if noise could explain the fall in the loss.

    Args:
        cfg: The run's config. `task.steps` is the maximum number of training steps.
        run_dir: The run folder, which gets `lr_find.csv` and `lr_find.png`.

    Returns:
        The contents for `result.json`. The suggestion, or None, is under "lr_find".

    Example:
        >>> result = stoker.run("task=lr_find", "data=cifar")
        >>> learning_rate = result["lr_find"]["suggestion"]
    """
    if isinstance(build.make_finetune(cfg), Probe):
        raise UserError(
            "A linear probe trains in seconds, so sweep its learning rate instead: "
            "-m optim.lr=0.0003,0.001,0.003"
        )
    stored = named_checkpoint(cfg) if cfg.checkpoint else None
    with closing(build.make_datamodule(cfg, stored and stored.inputs())) as data:
        rates, each_step = _range_test(cfg, data, stored)
    result = build.describe(data, run_dir)

    losses, lowest, has_fallen = lowest_loss(each_step)
    suggestion = float(f"{rates[lowest] / 10:.1g}") if has_fallen else None
    result["lr_find"] = {"suggestion": suggestion, "lowest_loss_at": rates[lowest]}
    save_finished(run_dir, result)
    files: Reports = {
        "lr_find.csv": partial(write_columns, columns={"lr": rates, "loss": losses}),
        "lr_find.png": partial(plot_rates, rates, losses, suggestion),
    }
    write_reports(run_dir, files)
    if suggestion:
        say(
            "result",
            f"the loss was lowest at a learning rate of {rates[lowest]:.1g}; "
            f"try optim.lr={suggestion}",
        )
    else:
        log.warning(
            "The loss hardly fell at any learning rate, so none is suggested. Try more task.steps "
            "or a larger loader.batch_size, or run task=doctor."
        )
    say("saved", str(run_dir / "lr_find.png"))
    return result


def lowest_loss(losses: np.ndarray) -> tuple[list[float], int, bool]:
    """Return the smoothed losses, the step of their minimum, and whether the fall exceeds noise."""
    window, ones = np.hanning(len(losses) // 20 * 2 + 3), np.ones_like(losses)
    weights = np.convolve(ones, window, "same")
    smooth = np.convolve(losses, window, "same") / weights
    # The first learning rates are too low to change the loss, so these steps are the baseline.
    start = losses[: max(5, len(losses) // 5)]
    lowest, noise = int(smooth.argmin()), np.diff(losses[: 2 * len(start)]).std() / math.sqrt(2)
    variance = np.convolve(ones, window**2, "same")[lowest] / weights[lowest] ** 2 + 1 / len(start)
    least = max(3.5 * noise * math.sqrt(variance), 0.05 * abs(smooth[lowest]))
    return (
        smooth.tolist(),
        lowest,
        bool(lowest >= len(start) and start.mean() - smooth[lowest] > least),
    )


def _range_test(
    cfg: DictConfig, data: Data, stored: StoredRun | None
) -> tuple[list[float], np.ndarray]:
    seed_everything(cfg.seed, verbose=False)
    network = network_for(cfg, data, stored)
    module = build.make_module(cfg, data, network)
    if stored:
        start_from(stored, cfg, module, network, data)
    steps = cfg.task.steps
    say("finding", f"up to {steps} steps, at learning rates from {LOWEST:g} to {HIGHEST:g}")
    # Hide Lightning's progress bar if stderr is not a terminal.
    no_bar = redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO())
    # Lightning saves a temporary checkpoint in this folder.
    with no_bar, tempfile.TemporaryDirectory() as folder:
        limits = {"max_epochs": -1, "max_steps": steps, "check_val_every_n_epoch": steps + 1}
        trainer = one_device_trainer(
            build.trainer_options(cfg) | limits | {"default_root_dir": folder}
        )
        found = Tuner(trainer).lr_find(
            module,
            datamodule=data.datamodule,
            min_lr=LOWEST,
            max_lr=HIGHEST,
            num_training=steps,
            early_stop_threshold=2.0,
            update_attr=False,
        )
    results = found.results if found else {"lr": [], "loss": []}
    averages = [loss for loss in results["loss"] if math.isfinite(loss)]
    if len(averages) < 10:
        raise UserError(
            "The loss was not finite even at the lowest learning rates. Run task=doctor."
        )
    return results["lr"][: len(averages)], _each_step(np.array(averages))


def _each_step(averages: np.ndarray) -> np.ndarray:
    """Recover each step's loss from Lightning's moving average.

    The average lags by about fifty steps, or four orders of magnitude of the learning rate.
    """
    sums = averages * (1 - BETA ** np.arange(2, len(averages) + 2))
    return (sums - BETA * np.concatenate([[0], sums[:-1]])) / (1 - BETA)
