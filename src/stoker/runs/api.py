"""What `python train.py` does, as functions. Each takes the command line's overrides."""

import os
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from stoker.core.console import log_to_console
from stoker.core.spawning import exit_if_unguarded
from stoker.runs.config.check import check_config
from stoker.runs.config.compose import compose
from stoker.runs.config.overrides import quote_override
from stoker.runs.resume import with_overrides_noted, with_saved_overrides
from stoker.runs.run import run_task

if TYPE_CHECKING:
    from stoker.runs.predictor import Predictor


def run(*overrides: str) -> dict[str, Any]:
    """Run a task, as `python train.py` does, and return the contents of its `result.json`."""
    exit_if_unguarded()
    log_to_console()
    whole = with_saved_overrides([quote_override(item, sweeping=False) for item in overrides])
    return run_task(with_overrides_noted(compose(whole), whole))


def load(checkpoint: str | os.PathLike[str], *overrides: str) -> "Predictor":
    """A run's best model, or a file's, as a function from inputs to labels and scores."""
    log_to_console()
    from stoker.runs.predictor import Predictor
    from stoker.runs.stored import StoredRun

    stored = StoredRun(os.fspath(checkpoint))
    return Predictor(stored, _checked_config(f"data={stored.data_option}", *overrides))


def datamodule(*overrides: str) -> Any:
    """The LightningDataModule that a run would use, prepared and set up."""
    exit_if_unguarded()
    log_to_console()
    from stoker.runs.build import make_datamodule

    return make_datamodule(_checked_config(*overrides)).datamodule


def _checked_config(*overrides: str) -> DictConfig:
    cfg = with_overrides_noted(compose(overrides), list(overrides))
    check_config(cfg)
    return cfg
