import gc
import json
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import stoker
from stoker import UserError

from fixtures import PLANTED, checkpoint, logged, table


def train(*overrides):
    """Two epochs of five batches."""
    test = "+data.test={_target_: own_data.Planted, start: 100}"
    base = (test, "model.width=8", "loader=single", "trainer.max_epochs=2", "run_dir=run")
    return stoker.run(*PLANTED, *base, *overrides)


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (("trainer.max_steps=3",), 3),
        (("trainer.max_steps=12", "trainer.max_epochs=null"), 12),
        (("trainer.accumulate_grad_batches=2", "optim=sgd"), 6),
        (("trainer.limit_train_batches=2", "trainer.gradient_clip_val=1"), 4),
        (("loader.drop_last=true",), 8),
    ],
)
@pytest.mark.slow
def test_the_schedule_ends_with_the_run(overrides, steps):
    assert {"val_accuracy", "test_accuracy"} <= set(train(*overrides)["metrics"])
    assert checkpoint("last")["global_step"] == steps
    assert checkpoint("last")["lr_schedulers"][0]["_last_lr"] == [0, 0]


@pytest.mark.parametrize("override", ["data.val_share=0", "trainer.limit_val_batches=0"])
@pytest.mark.slow
def test_without_validation_the_final_weights_are_tested(override):
    result = train(override)
    assert result["best_epoch"] is None
    assert set(result["metrics"]) >= {"train_loss", "train_accuracy", "test_loss", "test_accuracy"}
    assert not [name for name in result["metrics"] if name.startswith("val")]
    assert checkpoint("best")["global_step"] == checkpoint("last")["global_step"] == 10


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("monitor.metric=val_acc", "Did you mean val_accuracy"),
        ("trainer.precision=7", "Precision 7 is invalid"),
        ("+trainer.max_epoch=3", "max_epoch"),
        ("trainer.max_epochs=0", "would train nothing"),
        ("trainer.max_epochs=-1", "needs an end"),
        ("trainer.limit_train_batches=0.01", "limit_train_batches"),
    ],
)
def test_a_mistake_is_recorded_and_leaves_the_folder_usable(override, message):
    with pytest.raises(UserError, match=message):
        train(override, "trainer.accelerator=cpu")
    assert json.loads(Path("run/result.json").read_bytes())["status"] == "failed"
    assert not list(Path("run").rglob("*.ckpt"))


@pytest.mark.slow
def test_runs_leave_no_thread_process_or_open_file_behind():
    def held():
        for thread in threading.enumerate():  # A closed queue's thread shuts its pipe as it ends.
            if thread.name == "QueueFeederThread":
                thread.join(10)
        gc.collect()
        process = psutil.Process()
        files = process.num_fds() if hasattr(process, "num_fds") else 0
        return threading.active_count(), len(multiprocessing.active_children()), files

    def both_engines():
        return {
            train("run_dir=null", "loader=auto", f"loader.engine={engine}")["run_dir"]
            for engine in ("threads", "processes")
        }

    folders = both_engines()
    level = held()
    folders |= both_engines() | both_engines()
    assert all(now <= before for now, before in zip(held(), level, strict=True)), (level, held())
    assert len(folders) == 6


def test_the_mode_follows_the_metric_for_the_best_and_for_early_stopping():
    result = train("monitor.metric=val_loss", "callbacks=early_stopping", "data.val_share=0.5")
    assert result["monitor"]["mode"] == "min"
    assert result["monitor"]["value"] == pytest.approx(min(logged("val_loss")))
    states = checkpoint("last")["callbacks"]
    [stopping] = [state for name, state in states.items() if name.startswith("EarlyStop")]
    assert stopping["best_score"] == pytest.approx(min(logged("val_loss")))


def test_an_epoch_that_is_not_validated_shows_no_validation_score(capsys):
    train("trainer.max_epochs=3", "+trainer.check_val_every_n_epoch=2")
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("epoch")]
    assert [("train_loss" in line, "val_loss" in line) for line in lines] == [
        (True, False),
        (True, True),
        (True, False),
    ]


def test_a_smoke_run_scores_a_drawn_part_and_says_that_it_measures_nothing(capsys):
    x = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
    np.savez(
        "a.npz",
        x_train=x[:40],
        y_train=np.arange(40) % 2,
        x_val=x[40:],
        y_val=np.arange(360) // 180,
    )
    command = ("data=arrays", "data.root=a.npz", "model.width=4", "loader.batch_size=8")
    stoker.run(*command, "experiment=smoke", "run_dir=r")
    assert "so they do not measure the model" in capsys.readouterr().out
    assert all(int(row["val_count"]) for row in table("r/classes.csv"))
