"""The Python API for what `python train.py` does. Each function takes config overrides."""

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
    """Run a task, as `python train.py` does.

    Args:
        *overrides: Config overrides, written as on the command line. The default task is training.

    Returns:
        The contents of the run's `result.json`.

    Raises:
        UserError: If there is a mistake in the config or the data.

    Example:
        >>> result = stoker.run("data=cifar", "trainer.max_epochs=1")
        >>> accuracy = result["metrics"]["test_accuracy"]
    """
    exit_if_unguarded()
    log_to_console()
    whole = with_saved_overrides([quote_override(item, sweeping=False) for item in overrides])
    return run_task(with_overrides_noted(compose(whole), whole))


def load(checkpoint: str | os.PathLike[str], *overrides: str) -> "Predictor":
    """Load a trained model for prediction.

    Args:
        checkpoint: A `.ckpt` file, or a run folder, whose best checkpoint is loaded.
        *overrides: Config overrides, such as "trainer.accelerator=cpu".

    Returns:
        A `Predictor`. Call it on inputs to get their labels and scores.

    Example:
        >>> predictor = stoker.load("runs/mine")
        >>> labels, scores = predictor(["a.jpg", "b.jpg"])
    """
    log_to_console()
    from stoker.runs.predictor import Predictor
    from stoker.runs.stored import StoredRun

    stored = StoredRun(os.fspath(checkpoint))
    return Predictor(stored, _checked_config(f"data={stored.data_option}", *overrides))


def datamodule(*overrides: str) -> Any:
    """Build the LightningDataModule that a run would use, and prepare and set it up.

    Args:
        *overrides: Config overrides, written as on the command line.

    Returns:
        A `stoker.DataModule`, or your LightningDataModule if `data` names an ordinary one.

    Example:
        >>> data = stoker.datamodule("data=image_folder", "data.root=photos")
        >>> for batch in data.train_dataloader():
        ...     images = data.prepare_batch(batch, train=True)["image"]
        >>> data.close()
    """
    exit_if_unguarded()
    log_to_console()
    from stoker.runs.build import make_datamodule

    return make_datamodule(_checked_config(*overrides)).datamodule


def _checked_config(*overrides: str) -> DictConfig:
    cfg = with_overrides_noted(compose(overrides), list(overrides))
    check_config(cfg)
    return cfg
