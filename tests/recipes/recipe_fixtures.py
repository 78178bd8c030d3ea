"""What every recipe is to do. Each check takes the overrides of a small run."""

from pathlib import Path

import pytest

import stoker

from fixtures import TRAIN_PY, doctor, failed, python, result_of, same_weights, stop, stopping_at


def assert_trains_and_resumes_exactly(command, capsys):
    """This leaves a finished run in `run`, and returns its result."""
    whole = stoker.run(*command, "trainer.max_epochs=2", "run_dir=run")
    assert whole["data"]["is_sample"] and "NOT real data" in capsys.readouterr().out
    assert "Samples of the test split" in Path("run/report.html").read_text("utf-8")
    stop(*command, "trainer.max_epochs=2", "run_dir=cut", stopping_at(2))
    resumed = stoker.run("resume=cut", "loader.engine=processes", "loader.num_workers=1")
    assert same_weights("run", "cut") and resumed["monitor"] == whole["monitor"]
    return whole


def assert_two_devices_score_as_one(command, metric):
    """The ranks have unequal shares of the test split, or one has none."""
    ddp = ("trainer=ddp", "trainer.devices=2", "trainer.accelerator=cpu", "trainer.max_epochs=1")
    ran = python(TRAIN_PY, *command, *ddp, "run_dir=run")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    alone = stoker.run("task=eval", "checkpoint=run")["metrics"][metric]
    assert result_of("run")["metrics"][metric] == pytest.approx(alone, rel=1e-4, abs=1e-6)


def assert_can_be_checked_and_timed(command):
    failures = failed(doctor(*command, "loader=notebook"))
    assert not failures, failures
    assert stoker.run("task=bench", "task.seconds=0.2", *command)["speed"]["samples_per_s"] > 0


def predicted(source, checkpoint="run"):
    return Path(
        stoker.run("task=predict", f"checkpoint={checkpoint}", f"input={source}")["predictions"]
    )
