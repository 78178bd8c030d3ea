"""The Python interface. Its functions take the command line's overrides.

Worker processes import this file, so everything heavy is imported inside the functions.
"""

import os
from typing import TYPE_CHECKING, Any

from stoker.errors import UserError

if TYPE_CHECKING:
    from stoker.datamodules.base import DataModule
    from stoker.tasks.predict import Predictor

__all__ = ["UserError", "datamodule", "load", "run"]

# Without this, albumentations calls the network whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
# The loader's workers are the parallelism, and the tokenizers' own pool does not survive a fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def run(*overrides: str) -> dict[str, Any]:
    """Run a task, as `python train.py` does, and return the contents of its `result.json`."""
    _begin()
    from stoker.config.compose import compose
    from stoker.config.overrides import quote_override
    from stoker.tasks.resume import recalled, remember
    from stoker.tasks.run import run_task

    whole = recalled([quote_override(override, sweeping=False) for override in overrides])
    return run_task(remember(compose(whole), whole))


def load(checkpoint: str | os.PathLike[str], *overrides: str) -> "Predictor":
    """A run's best model, or a file's, as a function from inputs to labels and scores."""
    _begin(may_be_in_worker=True)
    from stoker.tasks.predict import Predictor
    from stoker.tasks.stored import StoredRun

    stored = StoredRun(os.fspath(checkpoint))
    return Predictor(stored, _checked_config(f"data={stored.data_option}", *overrides))


def datamodule(*overrides: str) -> "DataModule":
    """The data module that a run would use, prepared and set up for every split."""
    _begin()
    from stoker.tasks.parts import make_datamodule

    return make_datamodule(_checked_config(*overrides))


def _begin(may_be_in_worker: bool = False) -> None:
    from stoker.console import log_to_console
    from stoker.loading.main_guard import exit_if_unguarded

    if not may_be_in_worker:
        exit_if_unguarded()
    log_to_console()


def _checked_config(*overrides: str) -> Any:
    from stoker.config.check import check_config
    from stoker.config.compose import compose

    cfg = compose(overrides)
    check_config(cfg)
    return cfg
