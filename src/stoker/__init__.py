"""Stoker's Python interface. Both functions take the command line's overrides.

Worker processes import this file, so everything heavy is imported inside the functions.
"""

import os
from typing import TYPE_CHECKING, Any

from stoker.errors import UserError

if TYPE_CHECKING:
    from stoker.datamodules.base import DataModule

__all__ = ["UserError", "datamodule", "run"]

# Without this, albumentations calls the network whenever it is imported.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
# The loader's workers are the parallelism, and the tokenizers' own pool does not survive a fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def run(*overrides: str) -> dict[str, Any]:
    """Run a task, as `python train.py` does, and return the contents of its `result.json`."""
    from stoker.config.compose import compose
    from stoker.loading.main_guard import exit_if_unguarded
    from stoker.tasks.run import run_task

    exit_if_unguarded()
    return run_task(compose(overrides))


def datamodule(*overrides: str) -> "DataModule":
    """The data module that a run would use, prepared and set up for every split."""
    from stoker.loading.main_guard import exit_if_unguarded

    exit_if_unguarded()

    from stoker.config.check import check_config
    from stoker.config.compose import compose
    from stoker.console import log_to_console
    from stoker.tasks.parts import make_datamodule

    log_to_console()
    cfg = compose(overrides)
    check_config(cfg)
    return make_datamodule(cfg)
