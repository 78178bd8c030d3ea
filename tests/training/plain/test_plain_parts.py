"""Ordinary LightningModules and LightningDataModules, alone and together, in every task."""

from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError

from fixtures import (
    PLANTED,
    TRAIN_PY,
    checkpoint,
    doctor,
    failed,
    logged,
    needs_gloo,
    python,
    same_weights,
    slow,
    stop,
    stopping_at,
    table,
)

QUICK = ("loader=single", "loader.batch_size=8", "trainer.max_epochs=2", "trainer=cpu")
TEMPLATE = ("data=blobs", "module=template", "monitor.metric=val/acc", *QUICK)
MASKS = ("data=masks", "module=segmenter", "monitor.metric=val/iou", *QUICK)
GAN = ("data=blobs", "module=gan", *QUICK)
BUILT_IN_MODULE = ("data=blobs", "model=mlp", "model.width=8", "optim.lr=0.03", *QUICK)
PAIRS = {"template": TEMPLATE, "masks": MASKS, "gan": GAN, "built-in module": BUILT_IN_MODULE}
every_pair = pytest.mark.parametrize("command", PAIRS.values(), ids=PAIRS)


@pytest.fixture
def arrays():
    labels = np.arange(60) % 2
    samples = np.random.default_rng(0).normal(3 * labels[:, None], 1, (60, 4)).astype(np.float32)
    np.savez("blobs.npz", x=samples, y=labels)
    return ("data=arrays", "data.root=blobs.npz", *QUICK)


def predictions(*overrides):
    return table(stoker.run("task=predict", "checkpoint=run", *overrides)["predictions"])


@pytest.mark.slow
def test_a_pair_in_the_manner_of_the_hydra_template_trains_scores_and_predicts():
    result = stoker.run(*TEMPLATE, "run_dir=run")
    assert Path("blobs/calls").read_text("ascii") == "prepare fit test "
    assert result["monitor"] == {
        "metric": "val/acc",
        "mode": "max",
        "value": max(logged("val/acc")),
    }
    assert result["metrics"]["test/acc"] >= 0.9
    assert result["data"]["counts"] == {"train": 48, "val": 16, "test": 10}
    assert result["speed"]["samples_per_s"] * result["speed"]["training_s"] == pytest.approx(96)
    assert 0 < result["speed"]["wait_share"] < 1
    stored = checkpoint("best")  # It loads with weights_only.
    assert "net" not in stored["hyper_parameters"]
    assert stored["datamodule_hyper_parameters"]["batch_size"] == 8

    scored = stoker.run("task=eval", "checkpoint=run")
    assert scored["metrics"] == {"test/acc": result["metrics"]["test/acc"]}
    rows = predictions("data.held_out=7")
    assert [*rows[0]] == ["input", "guess", "margin"] and len(rows) == 7
    assert [row["guess"] for row in rows] == [str(int(float(row["margin"]) > 0)) for row in rows]
    with pytest.raises(UserError, match="reads its own files"):
        predictions("input=blobs")


def test_masks_are_predicted_as_they_are():
    result = stoker.run(*MASKS, "trainer.max_epochs=4", "run_dir=run")
    assert result["monitor"]["value"] == 1
    assert stoker.run("task=eval", "checkpoint=run")["metrics"] == {"val/iou": 1}
    rows = predictions("data.pictures=11", "run_dir=out")
    expected = torch.randint(3, (11, 8, 8), generator=torch.Generator().manual_seed(2))
    with np.load("out/predictions.npz") as arrays:
        assert np.array_equal([arrays[row["output"]] for row in rows], expected)


@pytest.mark.slow
def test_the_built_in_module_takes_an_ordinary_data_module():
    result = stoker.run(*BUILT_IN_MODULE, "run_dir=run")
    assert result["per_class"]["recall"] == {"0": 1, "1": 1}
    assert [row["label"] for row in predictions()] == ["0", "1"] * 5
    assert stoker.load("run")(np.float32([[0] * 4, [3] * 4])).labels == ["0", "1"]


def test_a_module_that_unpacks_its_batch_takes_the_built_in_data(arrays):
    result = stoker.run(*arrays, "module=tutorial", "monitor.metric=train_loss", "run_dir=run")
    assert result["monitor"]["value"] == pytest.approx(min(logged("train_loss")))
    assert result["best_epoch"] == 2
    weights, inputs = checkpoint("best")["state_dict"], torch.ones(1, 4)
    hidden = (inputs @ weights["backbone.weight"].T + weights["backbone.bias"]).relu()
    expected = hidden @ weights["head.weight"].T + weights["head.bias"]
    assert stoker.load("run").outputs(inputs.numpy()) == pytest.approx(expected.numpy(), abs=1e-6)


@pytest.mark.slow
def test_a_network_called_net_is_scored_with_no_optimiser_and_can_start_a_run(arrays):
    unlisted = ("~optim", "+optim={_target_: torch.optim.NAdam, lr: 0.01}")
    result = stoker.run(*arrays, "module=wrapper", "model.width=8", *unlisted, "run_dir=run")
    assert result["monitor"]["metric"] == "val_loss" and result["monitor"]["mode"] == "min"
    scored = stoker.run("task=eval", "checkpoint=run", "input=blobs.npz")
    assert [*scored["metrics"]] == ["test_loss"]
    rows = predictions("input=blobs.npz")  # No softmax has been applied.
    assert len(rows) == 60 and all(5 < float(row["output_1"]) < 6 for row in rows)
    stoker.run(*arrays, "checkpoint=run", "optim.lr=0", "run_dir=next")
    before, after = checkpoint("best")["state_dict"], checkpoint("best", "next")["state_dict"]
    assert torch.equal(before["net.1.weight"], after["network.1.weight"])


def test_a_stream_with_no_validation_is_monitored_by_what_the_epoch_logs_last(capsys):
    command = ("data=stream", "module=tutorial", *QUICK, "trainer.max_epochs=3")
    result = stoker.run(*command, "monitor.metric=late_loss", "optim.lr=1")
    assert result["best_epoch"] == 2 and result["data"]["counts"]["train"] is None
    assert "optim.lr= does not change it" in capsys.readouterr().err


@every_pair
@pytest.mark.slow
def test_a_resume_between_epochs_is_exact(command, capsys):
    command = (*command, "trainer.max_epochs=3")
    whole = stoker.run(*command, "run_dir=whole")
    stop(*command, "run_dir=cut", stopping_at(4 if "data=masks" in command else 6))
    resumed = stoker.run("resume=cut")
    assert same_weights("whole", "cut") and same_weights("whole", "cut", "best")
    assert resumed["metrics"] == whole["metrics"] and "warning" not in capsys.readouterr().err
    assert table("cut/metrics.csv") == table("whole/metrics.csv")


@pytest.mark.slow
def test_a_loader_that_is_made_anew_for_each_epoch_has_each_epochs_order():
    command = ("data=blobs", "module=tutorial", *QUICK, "trainer.max_epochs=2")
    stoker.run(*command, "run_dir=once")
    stoker.run(*command, "+trainer.reload_dataloaders_every_n_epochs=1", "run_dir=anew")
    assert same_weights("once", "anew")


@pytest.mark.parametrize("data", ["blobs", slow("fast")])
@pytest.mark.slow
def test_a_resume_in_mid_epoch_is_exact(data, capsys):
    command = (f"data={data}", "module=tutorial", *QUICK)
    stoker.run(*command, "run_dir=whole")
    stop(*command, "run_dir=cut", stopping_at(8))
    stoker.run("resume=cut")
    assert checkpoint("last", "cut")["global_step"] == 12
    assert same_weights("whole", "cut") and "no place" not in capsys.readouterr().err


@pytest.mark.slow
def test_loader_settings_reach_what_names_them_and_the_yaml_wins(capsys):
    result = stoker.run(*TEMPLATE, "loader=windows_safe", "loader.num_workers=1")
    chosen = [
        result["loader"][key] for key in ("num_workers", "start_method", "persistent_workers")
    ]
    assert chosen == [1, "spawn", True]
    result = stoker.run(*TEMPLATE, "+data.batch_size=6", "loader.prefetch_factor=4")
    assert result["loader"]["batch_size"] == 6
    assert "does not get loader.batch_size, loader.prefetch_factor" in capsys.readouterr().err


@every_pair
@pytest.mark.slow
def test_bench_tune_and_doctor(command):
    bench = stoker.run(*command, "task=bench", "task.seconds=0.5")["bench"]
    assert bench["together_samples_per_s"] > 0 and bench["stage_s"]["read"] > 0
    stoker.run(*command, "task=tune", "task.seconds=1", "loader=auto")
    assert stoker.run(*command, "loader=tuned")["status"] == "finished"
    checks = doctor(*command, "loader=auto")["checks"]
    assert {checks[name]["status"] for name in ("worker", "learning", "shuffling")} == {"pass"}
    assert not failed({"checks": checks})


@pytest.mark.parametrize(
    ("command", "check"),
    [
        ((*MASKS, "data.shuffle=false"), "shuffling"),
        ((*GAN, "module.lr=0"), "learning"),
        ((*BUILT_IN_MODULE, "+data.sizes=[49,16]"), "last batch"),
    ],
)
@pytest.mark.slow
def test_the_doctor_finds_a_planted_fault(command, check):
    assert [*failed(doctor(*command, "loader=notebook"))] == [check]


def test_tuning_what_takes_no_setting_is_refused():
    with pytest.raises(UserError, match="nothing to tune"):
        stoker.run("data=stream", "module=tutorial", "task=tune")


@pytest.mark.slow
def test_a_sweep_ranks_by_a_free_metric_name_and_skips_finished_jobs():
    command = (TRAIN_PY, "-m", *MASKS, "module.lr=0,0.5", "run_dir=sweep")
    assert python(*command).returncode == 0
    assert [row["module.lr"] for row in table("sweep/sweep.csv")] == ["0.5", "0"]
    assert python(*command).stdout.count("(finished earlier)") == 2


@needs_gloo
@every_pair
@pytest.mark.slow
def test_two_ranks_share_the_samples_and_resume(command):
    result = stoker.run(*command, "trainer.devices=2", "trainer.max_epochs=1", "run_dir=run")
    speed = result["speed"]
    assert speed["samples_per_s"] * speed["training_s"] == pytest.approx(
        result["data"]["counts"]["train"]
    )
    assert "data=masks" in command or Path("blobs/calls").read_text("ascii").count("prepare") == 1
    assert stoker.run("resume=run", "trainer.max_epochs=2")["devices"] == 2
    assert checkpoint("last")["epoch"] == 1


@needs_gloo
@pytest.mark.slow
def test_on_two_ranks_no_sample_is_scored_twice():
    command = (*BUILT_IN_MODULE, "+data.held_out=11", "+data.sizes=[48,15]")
    together = stoker.run(*command, "trainer.devices=2", "run_dir=run")["metrics"]
    alone = stoker.run("task=eval", "checkpoint=run", "trainer.devices=1")["metrics"]
    assert together["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-5)


def test_a_resume_says_if_a_stream_starts_its_epoch_again(capsys):
    stop("data=stream", "module=tutorial", *QUICK, "run_dir=cut", stopping_at(2))
    stoker.run("resume=cut")
    assert "stored no place in its epoch" in capsys.readouterr().err


def test_what_a_safe_checkpoint_cannot_hold_is_named_at_the_first_save():
    with pytest.raises(UserError, match=r"holds pathlib\..*Path"):
        stoker.run(*PLANTED, *QUICK, "+callbacks.odd._target_=own_parts.KeepsAnObject")


def test_ckpt_path_points_to_resume():
    with pytest.raises(UserError, match="pass resume=RUN_FOLDER"):
        stoker.run("ckpt_path=last.ckpt")
