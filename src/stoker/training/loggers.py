"""Log to `metrics.csv` and to experiment trackers. A resumed run continues the same logs."""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.optim import Optimizer

from stoker.core.console import log
from stoker.core.errors import UserError
from stoker.core.patches import logger_step
from stoker.core.paths import reason, write_text


class MetricsFile(Logger):
    """A logger that writes `metrics.csv`, and keeps the rows before `first_step` on a resume.

    Lightning's CSVLogger would start the file again. Excel locks a file while the file is open, so
    rows that cannot be written are kept until the next attempt.
    """

    name = version = ""

    def __init__(self, folder: Path, first_step: int = 0) -> None:
        self.path, self.spare = folder / "metrics.csv", folder / "metrics-new.csv"
        # The steps after the checkpoint are about to be trained and logged again.
        self._rows = self._rows_before(first_step) if first_step else []
        # The file's columns. This is empty if the whole file has to be written again.
        self._columns: list[str] = []
        self._is_behind = False

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing, because the hyperparameters are already in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        cells = {name: score if score == score else "" for name, score in metrics.items()}
        self._rows.append({**cells, "step": step})
        self._write()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_behind:
            self._write()
        if self._is_behind:
            with suppress(OSError):
                write_text(self.spare, _as_csv(self._rows, self._all_columns(), header=True))
                log.warning(f"{self.path} still cannot be written. Its rows are in {self.spare}.")

    def _write(self) -> None:
        try:
            if self._rows[-1].keys() <= set(self._columns):
                self._append(_as_csv(self._rows[-1:], self._columns, header=False))
            else:
                # A locked file fails here at once, so it does not delay the training step.
                self._append("")
                self._columns = self._all_columns()
                write_text(self.path, _as_csv(self._rows, self._columns, header=True))
                self.spare.unlink(missing_ok=True)
        except OSError as error:
            if not self._is_behind:
                cause = reason(error)
                log.warning(
                    f"{self.path} cannot be written: {cause}. The missing rows will be added once "
                    "the file can be written."
                )
            self._columns, self._is_behind = [], True
        else:
            self._is_behind = False

    def _append(self, text: str) -> None:
        with open(self.path, "ab", buffering=0) as file:
            start, left = file.tell(), text.encode()
            try:
                while left:
                    left = left[file.write(left) :]
            except OSError:
                # Remove the partial row, because a truncated number would look like a valid number.
                file.truncate(start)
                raise

    def _all_columns(self) -> list[str]:
        return sorted({name for row in self._rows for name in row})

    def _rows_before(self, step: int) -> list[dict[str, Any]]:
        path = self.spare if self.spare.exists() else self.path
        try:
            with open(path, encoding="utf-8-sig", newline="") as file:
                rows = [row for row in csv.DictReader(file) if None not in (*row, *row.values())]
            return [row for row in rows if int(row["step"]) < step]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"{path} cannot be read: {error!r}. Close any program that has it open, or if it "
                "was edited, move it out of the run folder."
            ) from error


def _as_csv(rows: list[dict[str, Any]], columns: list[str], header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def wandb_logger(
    save_dir: str, version: str, name: str | None = None, **options: Any
) -> WandbLogger:
    """Create the Weights & Biases logger for `logger=wandb`, and connect to the service.

    Args:
        save_dir: The run folder. The run supplies this argument.
        version: The run id, which the run supplies. It is also the id of the Weights & Biases run,
            so a resumed run continues the same charts.
        name: The display name. The default is the name of the run folder.
        **options: Other arguments of Lightning's `WandbLogger`, such as `project` and `offline`.

    Example:
        >>> stoker.run("data=cifar", "logger=wandb", "logger.project=birds")
    """
    logger = WandbLogger(name or Path(save_dir).name, save_dir, version, **options)
    with _explained("Weights & Biases", "Run `wandb login`, or pass logger.offline=true."):
        # Connect now, so that a failure is reported before the data is cached.
        _ = logger.experiment
    return logger


def mlflow_logger(
    save_dir: str,
    version: str,
    experiment_name: str,
    tracking_uri: str | None = None,
    run_name: str | None = None,
    tags: dict[str, str] | None = None,
) -> MLFlowLogger:
    """Create the MLflow logger for `logger=mlflow`, and connect to the tracking store.

    MLflow generates its own run ids, so Stoker's run id is stored in the tag `run_id`. A resumed
    run finds its MLflow run by that tag.

    Args:
        save_dir: The run folder. The run supplies this argument.
        version: The run id. The run supplies this argument.
        experiment_name: The name of the MLflow experiment.
        tracking_uri: The address of the tracking store. The default is `$MLFLOW_TRACKING_URI`, or
            else `mlflow.db` in the current folder.
        run_name: The display name. The default is the name of the run folder.
        tags: Extra tags for the MLflow run.

    Example:
        >>> stoker.run("data=cifar", "logger=mlflow", "logger.experiment_name=birds")
    """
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
    """Send the config to the trackers, and end the trackers' runs on exit.

    Otherwise the next run in a notebook would continue the same tracker run.
    """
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
    """A callback that logs the learning rate.

    Lightning's `LearningRateMonitor` would also add the learning rate to the run's metrics.
    """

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
    # Each tracker's client raises different exception types.
    except Exception as error:
        raise UserError(f"{tracker} cannot start a run: {error}\n{advice}") from error
