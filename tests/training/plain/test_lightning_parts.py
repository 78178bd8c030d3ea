"""torch's optimisers and Lightning's own callbacks, with the built-in module and data."""

from pathlib import Path

import pytest
import torch

import stoker
from stoker import UserError

from fixtures import PLANTED, checkpoint, logged, same_weights, slow, stop, stopping_at

RUN = (*PLANTED, "loader=single", "model.width=8", "trainer.max_epochs=3", "trainer=cpu")
EVERY_STEP = "+trainer.log_every_n_steps=1"


def callback(name, settings=""):
    return f"+callbacks.own={{_target_: lightning.pytorch.callbacks.{name}{settings}}}"


def test_one_cycle_spans_the_run():
    stoker.run(*RUN, "optim=one_cycle", "optim.lr=0.01", EVERY_STEP, "run_dir=run")
    rates = logged("lr")
    assert len(rates) == 15 and max(rates) == pytest.approx(0.01, rel=0.05) and rates[-1] < 1e-6


@pytest.mark.parametrize("batches", [10, slow(7)])
@pytest.mark.slow
def test_a_plateau_scheduler_watches_the_monitor_and_resumes_exactly(batches):
    command = (*RUN, "optim=plateau", "optim.scheduler.patience=0", "trainer.max_epochs=4")
    command += ("+optim.scheduler.threshold=2", "+optim.scheduler.threshold_mode=abs", EVERY_STEP)
    stoker.run(*command, "run_dir=run")
    assert logged("lr")[::5] == pytest.approx([1e-3, 1e-3, 3e-4, 9e-5])
    assert checkpoint("last")["lr_schedulers"][0]["mode"] == "max"
    stop(*command, "run_dir=cut", stopping_at(batches))
    stoker.run("resume=cut")
    assert same_weights("run", "cut")


def test_a_wrong_argument_of_an_optimiser_is_named():
    with pytest.raises(UserError, match=r"under `optim`.*momentum"):
        stoker.run(*RUN, "optim=plateau", "+optim.momentum=0.9")


@pytest.mark.slow
def test_a_bar_and_a_rate_monitor_change_no_weight(capsys):
    stoker.run(*RUN, "run_dir=bare")
    stoker.run(*RUN, callback("RichProgressBar"), "run_dir=rich")
    assert "Epoch 2" in capsys.readouterr().out
    stoker.run(*RUN, callback("LearningRateMonitor"), EVERY_STEP, "run_dir=run")
    assert logged("lr-AdamW/pg1") == pytest.approx(logged("lr"))
    assert same_weights("bare", "rich") and same_weights("bare", "run")


def test_a_model_checkpoint_saves_beside_the_runs_own():
    settings = ", filename: best, save_last: true, monitor: val_loss, mode: max"
    result = stoker.run(*RUN, callback("ModelCheckpoint", settings), "run_dir=run")
    assert checkpoint("best")["epoch"] + 1 == result["best_epoch"]
    assert stoker.load("run/checkpoints/lightning/best.ckpt").classes == ["low", "high"]


@pytest.mark.parametrize("batches", [slow(3), slow(7), 10])
@pytest.mark.slow
def test_finetuning_thaws_the_backbone_also_across_a_resume(batches):
    command = (*RUN, "+callbacks.thaw._target_=own_parts.Thaw")
    stoker.run(*command, "run_dir=run")
    stop(*command, "run_dir=cut", stopping_at(batches))
    at_stop = checkpoint("last", "cut")["state_dict"]["network.1.weight"]
    stoker.run("resume=cut")
    assert same_weights("run", "cut")
    assert not torch.equal(at_stop, checkpoint("last")["state_dict"]["network.1.weight"])


@pytest.mark.slow
def test_the_rate_finder_sets_the_peak_and_does_not_run_again_on_a_resume():
    finder = callback("LearningRateFinder", ", num_training_steps: 30, min_lr: 0.002, max_lr: 0.1")
    result = stoker.run(*RUN, finder, EVERY_STEP, "run_dir=run")
    assert len(logged("lr")) == 15 and 0.002 <= max(logged("lr")[1:]) <= 0.1
    assert sum(result["per_class"]["drawn"].values()) == 3 * 36
    stop(
        *RUN,
        finder,
        EVERY_STEP,
        "run_dir=cut",
        "+callbacks.stop={_target_: planted.stop_at, batches: 7}",
    )
    stoker.run("resume=cut", "callbacks.stop.batches=99")
    assert same_weights("run", "cut")


def test_with_checkpoints_off_the_final_weights_are_tested(capsys):
    test = "+data.test={_target_: own_data.Planted, start: 100}"
    result = stoker.run(*RUN, test, "+trainer.enable_checkpointing=false", "run_dir=run")
    assert result["best_epoch"] is None and "test_accuracy" in result["metrics"]
    assert result["metrics"]["val_loss"] == pytest.approx(logged("val_loss")[-1])
    assert (
        not list(Path("run").rglob("*.ckpt")) and "checkpoints are off" in capsys.readouterr().out
    )
