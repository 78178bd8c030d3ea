"""Tags and values, from the data to the predictions, on arrays."""

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import stoker
from stoker import UserError
from stoker.runs.tasks.lr_find import lowest_loss

from fixtures import (
    CPU,
    TRAIN_PY,
    checkpoint,
    datamodule,
    needs_gloo,
    points,
    predict,
    python,
    result_of,
    table,
)


@pytest.mark.plots
@pytest.mark.slow
def test_values_of_any_scale_are_learnt_and_reported_in_their_own_units():
    command, truth = points(kind="values")
    result = stoker.run(*command, "callbacks=early_stopping", "trainer.max_epochs=6", "run_dir=r")
    assert (result["monitor"]["metric"], result["monitor"]["mode"]) == ("val_mae", "min")
    with open("r/config.yaml", encoding="utf-8") as file:
        assert yaml.safe_load(file)["callbacks"]["early_stopping"]["metric"] == "val_mae"
    rows = predict("r", "new.npy")
    errors = np.abs([[float(row[f"value_{n}"]) for n in (0, 1)] for row in rows] - truth).mean(0)
    assert (errors < 0.3 * truth.std(0)).all() and result["metrics"]["test_spearman"] > 0.9
    assert [*result["per_value"]["mae"].values()] == pytest.approx(errors, 1e-2)
    assert [float(row["mae"]) for row in table("r/values.csv")] == pytest.approx(errors, 1e-2)
    assert Image.open("r/values.png").width > 800


@pytest.mark.slow
def test_tags_are_predicted_and_scored_by_the_thresholds_of_the_best_epoch():
    command, truth = points(kind="tags")
    result = stoker.run(*command, "callbacks=ema", "trainer.max_epochs=4", "run_dir=run")
    cuts = checkpoint("best")["class_scores"]["threshold"].numpy()
    assert [*result["per_class"]["threshold"].values()] == cuts.tolist() != [0.5] * 3
    rows = predict("run", "new.npy", "task.scores=all")
    chosen = np.array([[str(tag) in row["label"].split("|") for tag in range(3)] for row in rows])
    chances = np.array([[float(row[f"score_{tag}"]) for tag in range(3)] for row in rows])
    assert (chosen == (chances >= cuts)).all()
    f1 = (2 * (chosen * truth).sum(0) / (chosen + truth).sum(0)).mean()
    again = stoker.run("task=eval", "checkpoint=run", "input=points.npz")["metrics"]
    assert 0.6 < f1 == pytest.approx(result["metrics"]["test_macro_f1"])
    assert again["test_macro_f1"] == pytest.approx(f1)
    labels, _ = stoker.load("run")(np.load("new.npy"))
    assert ["|".join(tags) for tags in labels] == [row["label"] for row in rows]
    assert len(table("run/mistakes.csv")) == (chosen != truth).any(axis=1).sum()


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "own"), [("tags", "finetune=gradual"), ("values", "seed=1")])
def test_two_ranks_score_as_one_does(kind, own):
    command = (*points(kind=kind, count=124)[0], own, "callbacks=ema", "trainer.max_epochs=2")
    ran = python(TRAIN_PY, *command, CPU, "trainer.devices=2", "run_dir=run")
    assert ran.returncode == 0, ran.stderr
    alone = stoker.run("task=eval", "checkpoint=run", "run_dir=alone")["metrics"]
    assert {name: result_of("run")["metrics"][name] for name in alone} == pytest.approx(alone, 1e-4)
    assert [r["input"] for r in table("run/mistakes.csv")] == [
        r["input"] for r in table("alone/mistakes.csv")
    ]


def test_a_weighted_sampler_draws_rare_tags_more_often_and_refuses_values():
    def share(*overrides):
        data = datamodule(None, *points(kind="tags", count=800)[0], *overrides)
        return torch.cat([batch["label"] for batch in data.train_dataloader()]).float().mean(0)[2]

    assert share("sampler=weighted") > 1.3 * share()
    with pytest.raises(UserError, match="needs classes or tags, but the targets"):
        datamodule(None, *points(kind="values")[0], "sampler=weighted")


def test_the_regressor_reads_whole_numbers_as_values_and_never_as_class_numbers():
    x = np.linspace(-1, 1, 90, dtype=np.float32)[:, None]
    np.savez("a.npz", x=x, y=np.array([10, 20, 30]).repeat(30))
    command = ("data=arrays", "data.root=a.npz", "module=regressor", "model.width=16")
    stoker.run(*command, "optim.lr=0.2", "loader.batch_size=16", "run_dir=r")
    assert stoker.load("r").outputs(x[-1:])[0, 0] > 24
    with pytest.raises(UserError, match="Regressor learns values, and this data has classes"):
        stoker.run(*command, "data.targets=classes")


def test_a_model_that_predicts_one_class_is_warned_of(capsys):
    np.savez("a.npz", x=np.arange(80, dtype=np.float32).reshape(40, 2) * 1e-9, y=np.arange(40) % 2)
    stoker.run("data=arrays", "data.root=a.npz", "model.width=4", "trainer.max_epochs=1")
    assert "for every val sample" in capsys.readouterr().err


@pytest.mark.plots
@pytest.mark.slow
def test_the_suggested_rate_trains_well():
    command = points(count=400)[0]
    found = stoker.run("task=lr_find", *command, "run_dir=r")["lr_find"]
    losses = [float(row["loss"]) for row in table("r/lr_find.csv")]
    assert 1e-3 <= found["suggestion"] <= 0.3 and min(losses) < 0.7 * losses[0]
    trained = stoker.run(*command, f"optim.lr={found['suggestion']}")
    assert trained["metrics"]["test_accuracy"] > 0.85


def test_a_rate_is_suggested_only_where_the_loss_fell_by_more_than_luck():
    noises = np.random.default_rng(0).normal(0.7, 0.1, (50, 100))
    assert not any(lowest_loss(noise)[2] for noise in noises)
    dip = 0.4 * np.exp(-(((np.arange(100) - 70) / 10) ** 2))
    found = [lowest_loss(noise - dip) for noise in noises]
    assert all(has_fallen and abs(step - 70) < 10 for _, step, has_fallen in found)


@pytest.mark.parametrize(("kind", "own"), [("values", "seed=0"), ("classes", "callbacks=ema")])
def test_three_digits_are_refused_where_they_would_spoil_the_result(kind, own):
    with pytest.raises(UserError, match=r"trainer\.precision=bf16-mixed"):
        stoker.run(*points(kind=kind)[0], own, "trainer.precision=bf16-true")
