import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError

from fixtures import (
    PLANTED,
    files_limited_to,
    result_of,
    same_weights,
    slow,
    stop,
    stopping_at,
    table,
    weights,
)

SMALL = (*PLANTED, "loader=single", "trainer.max_epochs=2")


@pytest.mark.slow
def test_auto_starts_and_then_continues_and_a_named_run_never_starts():
    Path("empty").mkdir()
    for missing in ("empty", "nowhere"):
        with pytest.raises(UserError, match=f"resume={missing}"):
            stoker.run(*SMALL, f"resume={missing}")
    command = (*SMALL, "run_dir=r", "resume=auto", stopping_at(2))
    stop(*command)
    first = stoker.run(*command)
    before = weights("r")
    again = stoker.run(*command)  # Nothing is left to do.
    assert (again["monitor"], again["speed"]) == (first["monitor"], first["speed"])
    assert all(torch.equal(before[name], value) for name, value in weights("r").items())
    stoker.run("resume=r", "trainer.max_epochs=3")
    assert sum(bool(row["train_loss"]) for row in table("r/metrics.csv")) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("loader.batch_size=4", "batch size changed from 8 to 4"),
        ("data.classes=[a,b]", "classes changed"),
        ("data.val_share=0.5", "hold-out changed from a share of 0.1 to a share of 0.5"),
        ("optim.lr=1", r"optim\.lr from 0\.001 to 1"),
    ],
)
@pytest.mark.slow
def test_a_change_that_would_break_the_run_is_refused_and_leaves_it_be(change, message):
    stoker.run(*SMALL, "run_dir=r")
    before = {
        name: Path("r", name).read_bytes() for name in ("config.yaml", "result.json", "metrics.csv")
    }
    with pytest.raises(UserError, match=rf"{message}.*checkpoint="):
        stoker.run("resume=r", change)
    assert before == {name: Path("r", name).read_bytes() for name in before}


def test_a_nan_stops_the_run_and_spares_the_last_good_checkpoint(monkeypatch):
    from stoker_project.module import Classifier

    step = Classifier.training_step
    monkeypatch.setattr(
        Classifier,
        "training_step",
        lambda self, batch: step(self, batch) * (1 if self.global_step < 7 else torch.nan),
    )
    with pytest.raises(UserError, match="turned NaN or infinite by step 8"):
        stoker.run(*SMALL, "run_dir=r", "save_minutes=0")
    assert torch.load("r/checkpoints/last.ckpt")["global_step"] == 7  # It is saved by time too.
    assert all(value.isfinite().all() for value in weights("r").values())


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole():
    stoker.run(*SMALL, "run_dir=whole")
    stop(*SMALL, "run_dir=r", stopping_at(2))
    before = Path("r/checkpoints/last.ckpt").read_bytes()
    with files_limited_to(len(before) // 2), pytest.raises(UserError, match=r"be saved.*resume="):
        stoker.run("resume=r")
    assert os.listdir("r/checkpoints") == ["last.ckpt"]
    assert Path("r/checkpoints/last.ckpt").read_bytes() == before
    stoker.run("resume=r")
    assert same_weights("whole", "r")


def test_the_advice_after_a_failed_first_save_works():
    with files_limited_to(100_000), pytest.raises(UserError, match="same command") as raised:
        stoker.run(*SMALL, "run_dir=r")
    assert not os.listdir("r/checkpoints")
    advice = str(raised.value).rpartition("with ")[2].split()
    assert stoker.run(*SMALL, "run_dir=r", *advice)["status"] == "finished"


def with_validation(labels):
    """A run on arrays, whose validation split has these labels."""
    x, y = np.float32([[0], [1]] * 20), [0, 1] * 20
    np.savez("a.npz", x_train=x, y_train=y, x_val=x[:4], y_val=labels)
    return "data=arrays", "data.root=a.npz", "model.width=8", "optim.lr=0.05", "loader.batch_size=8"


@pytest.mark.parametrize("epochs", [4, slow(6)])
@pytest.mark.slow
def test_a_resume_scores_the_best_on_validation_as_it_is_now(capsys, epochs):
    command = (*with_validation([0, 1, 0, 1]), "callbacks=early_stopping", "trainer.max_epochs=4")
    assert stoker.run(*command, "run_dir=r")["monitor"]["value"] == 1
    with_validation([1, 0, 1, 1])
    result = stoker.run("resume=r", f"trainer.max_epochs={epochs}")
    assert "val_accuracy from 1.0000 to 0.2500" in capsys.readouterr().err
    assert (result["monitor"]["value"], result["best_epoch"]) == (0.25, epochs)
    assert result["per_class"]["recall"] == {"0": 0, "1": pytest.approx(1 / 3)}
    assert stoker.run("resume=r")["metrics"] == result["metrics"]
    assert "other scores" not in capsys.readouterr().err


@pytest.mark.parametrize("epochs", [2, slow(3)])
@pytest.mark.slow
def test_a_resume_with_no_best_checkpoint_says_so_and_chooses_anew(capsys, epochs):
    worst_first = ("monitor.metric=val_loss", "monitor.mode=max", "trainer.max_epochs=2")
    assert stoker.run(*with_validation([0, 1, 0, 1]), *worst_first, "run_dir=r")["best_epoch"] == 1
    os.remove("r/checkpoints/best.ckpt")
    result = stoker.run("resume=r", f"trainer.max_epochs={epochs}")
    assert "best.ckpt is missing" in capsys.readouterr().err
    scored = stoker.run("task=eval", "checkpoint=r")["metrics"]["val_loss"]
    assert (result["best_epoch"], result["monitor"]["value"]) == (2, pytest.approx(scored))


def test_a_checkpoint_with_a_damaged_block_is_refused_by_every_task():
    stoker.run(*SMALL, "run_dir=r")
    path = Path("r/checkpoints/best.ckpt")
    with zipfile.ZipFile(path) as archive:
        start = max(archive.infolist(), key=lambda member: member.file_size).header_offset + 200
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(4096) + data[start + 4096 :])
    for command in (["task=eval", "checkpoint=r"], ["resume=r"], [*SMALL, "checkpoint=r"]):
        with pytest.raises(UserError, match=r"best\.ckpt cannot be opened.*damaged"):
            stoker.run(*command)
    assert result_of("r")["status"] == "finished"


def test_a_run_follows_data_that_has_moved_with_the_project(tmp_path, monkeypatch):
    np.savez("points.npz", x=np.arange(40.0)[:, None], y=np.arange(40) % 2)
    stoker.run("data=arrays", "data.root=points.npz", "trainer.max_epochs=1", "run_dir=run")
    before = Path.cwd()
    monkeypatch.chdir(shutil.copytree(before, tmp_path / "moved"))
    (before / "points.npz").unlink()
    assert stoker.run("resume=run", "trainer.max_epochs=2")["status"] == "finished"
    assert str(before) not in Path("run/config.yaml").read_text("utf-8")
