"""Experiment trackers. A resumed run goes on in the tracker's run that it began."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from torch.optim import Optimizer

from stoker.errors import UserError
from stoker.private import logger_step


def wandb_logger(
    save_dir: str, version: str, name: str | None = None, **options: Any
) -> WandbLogger:
    """`logger=wandb`. The run's id is also that of the tracker's run."""
    logger = WandbLogger(name or Path(save_dir).name, save_dir, version, **options)
    with _explained("Weights & Biases", "Run `wandb login`, or pass logger.offline=true."):
        _ = logger.experiment  # It connects now, before the data is cached.
    return logger


def mlflow_logger(
    save_dir: str,
    version: str,
    experiment_name: str,
    tracking_uri: str | None = None,
    run_name: str | None = None,
    tags: dict[str, str] | None = None,
) -> MLFlowLogger:
    """MLflow makes up its own run ids, so ours is a tag."""
    from mlflow import MlflowClient

    uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    with _explained("MLflow", "Check logger.tracking_uri."):
        client = MlflowClient(uri)
        found = client.get_experiment_by_name(experiment_name)
        earlier = found and client.search_runs([found.experiment_id], f"tags.run_id = '{version}'")
        logger = MLFlowLogger(
            experiment_name,
            run_name or Path(save_dir).name,
            uri,
            {"run_id": version, "run_dir": save_dir, **(tags or {})},
            run_id=earlier[0].info.run_id if earlier else None,
        )
        _ = logger.experiment
    return logger


@contextmanager
def tracking(loggers: Sequence[Logger], config: dict[str, Any] | None) -> Iterator[None]:
    """Hand the trackers the config, and end their runs, so that the next in a notebook is new."""
    status = 1
    try:
        for logger in loggers if config else ():
            logger.log_hyperparams(config or {})
        yield
        status = 0
    finally:
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=status)
            elif status:
                logger.finalize("failed")


class RateLog(Callback):
    """Logs the learning rate. Lightning's monitor would also put it among the run's scores."""

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        step = logger_step(trainer)
        if every and step % every == 0 and optimizer is trainer.optimizers[0]:
            rate = float(optimizer.param_groups[0]["lr"])
            for logger in trainer.loggers:
                logger.log_metrics({"lr": rate}, step)


@contextmanager
def _explained(tracker: str, advice: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # Each client has its own kinds.
        raise UserError(f"{tracker} cannot start a run: {error}\n{advice}") from error
