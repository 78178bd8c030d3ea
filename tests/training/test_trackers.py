"""Each tracker's real client, offline: one run across a resume, with its config and rate."""

import sys
from pathlib import Path

import pytest
import yaml

import stoker
from stoker import UserError

from fixtures import PLANTED, stop, stopping_at, table

RUN = (*PLANTED, "loader=single", "trainer.max_epochs=2", "+trainer.log_every_n_steps=3")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))


def stop_and_resume(*logger):
    """Returns the run's id. Its epochs end at steps 4 and 9."""
    stop(*RUN, "run_dir=r", *logger, stopping_at(7))
    stoker.run("resume=r", "loader.num_workers=0")
    return yaml.safe_load(Path("r/config.yaml").read_bytes())["run_id"]


@pytest.mark.slow
def test_csv_has_the_rate_of_the_schedule():
    stop_and_resume("logger=csv")
    rates = {int(row["step"]): float(row["lr"]) for row in table("r/metrics.csv") if row["lr"]}
    assert [*rates] == [0, 3, 6, 9] and 0.001 == rates[0] > rates[3] > rates[6] > rates[9] > 0


@pytest.mark.slow
def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_id = stop_and_resume("logger=tensorboard")
    [folder] = Path("r/tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert folder.name == run_id and "batch_size: 8" in (folder / "hparams.yaml").read_text("utf-8")
    assert [event.step for event in events.Scalars("val_loss")] == [4, 9]
    assert [event.step for event in events.Scalars("lr")] == [0, 3, 6, 9]


@pytest.mark.slow
def test_mlflow():
    from mlflow import MlflowClient

    uri = f"sqlite:///{Path('tracked.db').resolve().as_posix()}"
    run_id = stop_and_resume("logger=mlflow", f"logger.tracking_uri='{uri}'")
    client = MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("stoker").experiment_id])
    assert (run.data.tags["run_id"], run.info.status) == (run_id, "FINISHED")
    assert run.data.params["loader/batch_size"] == "8"
    assert [m.step for m in client.get_metric_history(run.info.run_id, "val_loss")] == [4, 9]


@pytest.mark.slow
def test_wandb():
    import wandb

    try:
        run_id = stop_and_resume("logger=wandb", "logger.offline=true")
        assert wandb.run is None  # Or a notebook's next run would be logged into this one.
    finally:
        wandb.teardown()
    first, second = (
        p.read_bytes() for p in sorted(Path("r/wandb").glob(f"offline-*/run-{run_id}.wandb"))
    )
    assert b"batch_size" in first and b"val_loss" in first and b"val_loss" in second


def test_a_missing_client_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match=r'pip install "mlflow>=3"'):
        stoker.run(*RUN, "logger=mlflow")
