import os
from pathlib import Path

import pytest
import torch

import stoker
from stoker import UserError

from fixtures import (
    PLANTED,
    assert_resumes_exactly,
    same_weights,
    stop,
    stopping_at,
    table,
    weights,
)

SMALL = (*PLANTED, "loader=single", "trainer.max_epochs=2")


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        (["sampler=weighted", "loader.batch_size=12"], range(1, 7)),
        (["trainer.accumulate_grad_batches=2", "loader.batch_size=5"], [1, 4, 7, 9]),
        (["trainer.max_steps=5", "sampler=deferred", "loader.batch_size=12"], [2, 3, 4]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_that_is_stopped_at_each_step_ends_with_the_same_weights(overrides, stops):
    noisy = ("+data.train.suits_threads=true", "model.dropout=0.3", "model.width=8")
    assert_resumes_exactly([*PLANTED, *noisy, *overrides], stops)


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
        ("data.val_share=0.5", "number of training samples changed"),
        ("optim.lr=1", r"optim\.lr from 0\.001 to 1"),
    ],
)
def test_a_change_that_would_break_the_run_is_refused_and_leaves_it_be(change, message):
    stoker.run(*SMALL, "run_dir=r")
    before = {
        name: Path("r", name).read_bytes() for name in ("config.yaml", "result.json", "metrics.csv")
    }
    with pytest.raises(UserError, match=rf"{message}.*checkpoint="):
        stoker.run("resume=r", change)
    assert before == {name: Path("r", name).read_bytes() for name in before}


def test_a_nan_stops_the_run_and_spares_the_last_good_checkpoint(monkeypatch):
    from stoker.models.classifier import Classifier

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


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_previous_checkpoint_whole():
    import resource

    stoker.run(*SMALL, "run_dir=whole")
    stop(*SMALL, "run_dir=r", stopping_at(2))
    before, limits = (
        Path("r/checkpoints/last.ckpt").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be saved.*resume="):
            stoker.run("resume=r")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("r/checkpoints") == ["last.ckpt"]
    assert Path("r/checkpoints/last.ckpt").read_bytes() == before
    stoker.run("resume=r")
    assert same_weights("whole", "r")
