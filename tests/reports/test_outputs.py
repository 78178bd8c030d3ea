"""What a run writes: whole or not at all, never over what is not its own, and the result first."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker import UserError
from stoker.core import paths
from stoker.core.console import log_to_console
from stoker.runs import folder
from stoker.training import loggers
from stoker.training.loggers import MetricsFile

from fixtures import PLANTED, TRAIN_PY, files_limited_to, python, result_of, slow, table, write

QUICK = ("model.width=4", "trainer.max_epochs=1", "loader=single")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run, beside its data."""
    home = tmp_path_factory.mktemp("trained")
    np.savez(home / "a.npz", x=np.arange(3000.0)[:, None], y=np.arange(3000) % 2)
    stoker.run("data=arrays", f"data.root={home / 'a.npz'}", *QUICK, f"run_dir={home / 'run'}")
    return home


@pytest.mark.plots
@pytest.mark.parametrize("count", [1, slow(2), slow(1001), slow(21_000)])
def test_every_report_is_written_for_any_number_of_classes(count, capsys):
    command = ("data=custom", "data.train._target_=own_data.Classes", f"+data.train.count={count}")
    result = stoker.run(*command, *QUICK, "trainer.limit_train_batches=2", "run_dir=r")
    scored = stoker.run(
        "task=eval", "checkpoint=r", "run_dir=e", "allow_targets=[own_data.Classes]"
    )
    assert "left out" not in capsys.readouterr().err
    assert result["per_class"]["recall"] == scored["per_class"]["recall"]
    assert len(table("r/classes.csv")) == len(table("e/classes.csv")) == count
    assert Path("r/confusion.png").exists() == Path("e/confusion.csv").exists() == (count == 2)
    assert all(Image.open(f"r/{name}.png").width > 400 for name in ("curves", "class_counts"))
    assert Path("e/mistakes.csv").exists()
    assert all(Path(run, "report.html").stat().st_size < 1e6 for run in "re")


def test_a_report_that_fails_costs_neither_the_result_nor_the_other_reports(monkeypatch, capsys):
    def broken(*arguments, **keywords):
        seen.append(result_of("r")["status"])
        raise ZeroDivisionError("planted")

    seen = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", broken)
    result = stoker.run(*PLANTED, *QUICK, "run_dir=r")
    assert seen == ["finished"] * 3 and "val_accuracy" in result["metrics"]
    assert "curves.png is left out" in capsys.readouterr().err
    assert len(table("r/confusion.csv")) == 2 and not list(Path("r").glob("*.png*"))


@pytest.mark.slow
def test_a_full_disk_leaves_no_part_of_the_predictions(trained):
    command = ("task=predict", f"checkpoint={trained / 'run'}", f"input={trained / 'a.npz'}")
    with files_limited_to(30_000), pytest.raises(UserError, match=r"predictions\.csv cannot be"):
        stoker.run(*command, "run_dir=p")
    assert not list(Path("p").glob("*predictions*"))
    assert len(table(stoker.run(*command, "run_dir=p")["predictions"])) == 3000


def test_a_full_disk_leaves_whole_rows_of_metrics_and_they_catch_up():
    file = MetricsFile(Path())
    with files_limited_to(100):
        for step in range(20):
            file.log_metrics({"loss": 0.123456}, step)
    assert {row["loss"] for row in table("metrics.csv")} == {"0.123456"}
    file.finalize("success")
    assert [int(row["step"]) for row in table("metrics.csv")] == list(range(20))


def test_metrics_that_a_spreadsheet_holds_open_end_no_run_and_lose_no_row(monkeypatch, capsys):
    def locked(path, mode="r", **options):
        raise PermissionError(13, "The file is in use")

    log_to_console()
    file = MetricsFile(Path())
    file.log_metrics({"loss": 3}, 0)
    with monkeypatch.context() as patch:
        patch.setattr(loggers, "open", locked, raising=False)
        file.log_metrics({"loss": 2}, 1)
        file.log_metrics({"loss": 1, "lr": 1}, 2)
        file.finalize("success")
    assert capsys.readouterr().err.count("cannot be written") == 2
    assert (len(table("metrics.csv")), len(table("metrics-new.csv"))) == (1, 3)
    MetricsFile(Path(), first_step=3).log_metrics({"loss": 0}, 3)
    assert [row["loss"] for row in table("metrics.csv")] == ["3", "2", "1", "0"]
    assert os.listdir() == ["metrics.csv"]


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses to replace an open file")
def test_a_file_that_is_held_for_a_moment_is_replaced_after_it():
    with open(write(Path("a.txt"), "old"), "rb") as held:
        threading.Timer(0.5, held.close).start()
        paths.write_text(Path("a.txt"), "new")
    assert Path("a.txt").read_bytes() == b"new"


@pytest.mark.parametrize("name", ["classes.csv", "config.yaml", "result.json"])
def test_a_folder_with_a_users_file_of_a_runs_name_is_refused(name):
    mine = write(Path("mine", name), "[1]")
    with pytest.raises(UserError, match=f"holds {name}, which no run"):
        stoker.run(*PLANTED, *QUICK, "run_dir=mine", "resume=auto")
    assert mine.read_bytes() == b"[1]" and os.listdir("mine") == [name]


def test_a_folder_with_only_other_files_is_used_and_every_file_of_a_run_is_known():
    logs = [write(Path("r", name), "mine\n") for name in ("slurm-7.out", "run.log")]
    stoker.run(*PLANTED, *QUICK, "run_dir=r")
    assert all(path.read_text("utf-8").startswith("mine\n") for path in logs)
    written = {path.name for path in Path("r").glob("[!.]*") if path.is_file()}
    assert written - {path.name for path in logs} <= set(folder._RUN_FILES)


def test_the_folder_of_a_data_file_or_of_the_input_is_refused(trained):
    data, before = trained / "a.npz", sorted(trained.iterdir())
    for command in (
        ["data=arrays", f"data.root={data}"],
        ["task=predict", f"checkpoint={trained / 'run'}", f"input={data}"],
    ):
        with pytest.raises(UserError, match=r"holds the data, a\.npz"):
            stoker.run(*command, f"run_dir={trained}")
    assert sorted(trained.iterdir()) == before


def test_a_run_that_waited_for_its_folder_looks_again(trained, monkeypatch):
    """The other run ends while this one waits for the lock."""
    in_use = folder.in_use

    def after_the_other_run(place):
        os.makedirs("r/checkpoints")
        for name in ("checkpoints/last.ckpt", "config.yaml", "provenance.json", "result.json"):
            Path("r", name).write_bytes((trained / "run" / name).read_bytes())
        return in_use(place)

    monkeypatch.setattr(folder, "in_use", after_the_other_run)
    with pytest.raises(UserError, match="already holds a run"):
        stoker.run(*PLANTED, *QUICK, "run_dir=r", "seed=5")
    assert Path("r/config.yaml").read_bytes() == (trained / "run/config.yaml").read_bytes()


def test_a_folder_that_another_run_holds_is_refused(monkeypatch):
    monkeypatch.setattr(folder, "LOCK_WAIT_S", 0.01)
    os.mkdir("r")
    with folder.in_use(Path("r").resolve()), pytest.raises(UserError, match="Another run is using"):
        stoker.run(*PLANTED, *QUICK, "run_dir=r")


def test_a_sweep_and_a_run_take_neither_each_others_folder_nor_a_users_table():
    write(Path("mine/sweep.csv"), "mine")
    ran = python(TRAIN_PY, "-m", *PLANTED, "seed=0,1", "run_dir=mine")
    assert ran.returncode == 2 and "holds sweep.csv" in ran.stderr
    write(Path("s/0/job.json"), "{}")
    with pytest.raises(UserError, match="already holds a sweep"):
        stoker.run(*PLANTED, "run_dir=s")
