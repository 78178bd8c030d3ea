"""The scores of classes, tags and values are scikit-learn's and SciPy's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from torchmetrics import AUROC

import stoker
from stoker import UserError
from stoker.training import make_scores

from fixtures import CPU, TRAIN_PY, needs_gloo, points, python, result_of, slow, table

ALL = "metrics=[auc,f1,kappa]"


def scored(kind, outputs, truth, split="val", scores=None):
    scores = scores or make_scores(kind, outputs.shape[1], [], None)
    for part in np.array_split(np.arange(len(truth)), 3):
        scores.update(torch.tensor(outputs[part]), torch.tensor(truth[part]), torch.tensor(1.0))
    return scores, scores.finish(split)


@settings(max_examples=15)
@given(st.integers(0, 2**31))
def test_tags_get_the_best_thresholds_on_validation_and_keep_them_for_the_test(seed):
    rng = np.random.default_rng(seed)
    truth = (rng.random((2, 40, 3)) < 0.3) | (np.arange(40)[:, None] == 0)
    logits = (truth + rng.normal(size=truth.shape)).round(1).astype(np.float32)  # With ties.
    chances = torch.tensor(logits).sigmoid().numpy()
    scores, val = scored("tags", logits[0], truth[0])
    cuts = scores.thresholds.numpy().copy()
    f1s = [sk.f1_score(truth[0], chances[0] >= c, average=None) for c in np.unique(chances[0])[::9]]
    assert (sk.f1_score(truth[0], chances[0] >= cuts, average=None) >= np.max(f1s, 0) - 1e-6).all()
    assert val["map"] == pytest.approx(sk.average_precision_score(truth[0], chances[0]), 1e-5)

    _, test = scored("tags", logits[1], truth[1], "test", scores)
    for average in ("macro", "micro"):
        expected = sk.f1_score(truth[1], chances[1] >= cuts, average=average)
        assert test[f"{average}_f1"] == pytest.approx(expected, 1e-5)


def test_a_tag_that_a_split_lacks_has_no_part_in_the_mean_precision():
    scores, val = scored("tags", np.float32([[2, -1], [-2, -1], [-2, -1]]), np.eye(3, 2) * [1, 0])
    assert val["map"] == val["macro_f1"] == 1 and scores.thresholds[1] == 0.5


@settings(max_examples=15)
@given(st.integers(0, 2**31))
def test_values_are_scored_as_scipy_does(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(5, size=(30, 2)).astype(np.float32)
    values = (truth + rng.normal(size=truth.shape)).astype(np.float32)
    _, scores = scored("values", values, truth)
    columns = list(zip(values.T, truth.T, strict=True))
    assert scores == pytest.approx(
        {
            "loss": 1,
            "mae": sk.mean_absolute_error(truth, values),
            "rmse": sk.root_mean_squared_error(truth, values),
            "pearson": np.mean([stats.pearsonr(*column)[0] for column in columns]),
            "spearman": np.mean([stats.spearmanr(*column)[0] for column in columns]),
        },
        1e-4,
    )


def assert_like_sklearn(metrics, truth):
    chances = stoker.load("run").outputs(np.load("new.npy"))
    guesses = chances.argmax(1)
    expected = {
        "test_auc": sk.roc_auc_score(truth, chances, multi_class="ovr"),
        "test_f1": sk.f1_score(truth, guesses, average="macro"),
        "test_kappa": sk.cohen_kappa_score(truth, guesses, weights="quadratic"),
        "test_loss": sk.log_loss(truth, chances),
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, 1e-4)
    assert 0 < metrics["test_kappa"] < 1


def test_auc_f1_and_kappa_are_one_override_and_can_be_monitored():
    command, truth = points()
    short = ("trainer.max_epochs=1", "optim.lr=0.01", "monitor.metric=val_kappa")
    result = stoker.run(*command, ALL, *short, "run_dir=run")
    assert_like_sklearn(result["metrics"], truth)
    kappa = result["metrics"]["val_kappa"]
    assert result["monitor"] == {"metric": "val_kappa", "mode": "max", "value": kappa}


@needs_gloo
@pytest.mark.slow
def test_ranks_count_each_sample_once_even_if_one_has_none():
    command, truth = points(count=124)  # 31 to test, and with these folds 1 to validate.
    ranks = (CPU, "trainer.devices=2", "trainer.max_epochs=1", "data.folds=93", "run_dir=run")
    ran = python(TRAIN_PY, *command, ALL, "optim.lr=0.01", "loader.batch_size=8", *ranks)
    assert ran.returncode == 0, ran.stderr
    assert result_of("run")["data"]["counts"]["val"] == 1
    assert_like_sklearn(result_of("run")["metrics"], truth)


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("classes", "classification.MulticlassMatthewsCorrCoef"),
        slow("tags", "AUROC"),
        slow("values", "regression.R2Score"),
    ],
)
def test_any_metric_is_given_its_sizes_and_needs_no_permission_later(kind, target):
    command, _ = points(kind=kind)
    own = f"+module.metrics.mine._target_=torchmetrics.{target}"
    result = stoker.run(*command, own, "trainer.max_epochs=3", "run_dir=run")
    again = stoker.run("task=eval", "checkpoint=run")["metrics"]["test_mine"]
    assert 0.5 < result["metrics"]["test_mine"] == pytest.approx(again, 1e-3)


def test_a_metric_of_classes_is_refused_for_values():
    with pytest.raises(UserError, match=r"module\.metrics\.kappa cannot score values"):
        stoker.run(*points(kind="values")[0], "metrics=kappa")


def test_a_loss_of_ones_own_serves_training_and_validation():
    command, truth = points()
    loss = "+module.loss._target_=torch.nn.MultiMarginLoss"
    metrics = stoker.run(*command, loss, "trainer.max_epochs=4", "run_dir=run")["metrics"]
    logits = stoker.load("run").network(torch.tensor(np.load("new.npy")))
    expected = torch.nn.functional.multi_margin_loss(logits, torch.tensor(truth)).item()
    assert metrics["test_loss"] == pytest.approx(expected, 1e-4)
    assert metrics["train_loss"] < 0.29  # Smoothed cross-entropy cannot be.
    with pytest.raises(UserError, match="only the default loss"):
        stoker.run(*command, loss, "module.class_weighting=1")


def test_a_class_that_a_split_lacks_has_no_part_in_its_auc():
    scores = make_scores("classes", 3, [], {"auc": AUROC("multiclass", num_classes=3)})
    logits = np.float32([[2, 0, 0], [0, 2, 0]] * 3)
    assert scored("classes", logits, np.arange(6) % 2, scores=scores)[1]["auc"] == 1
    assert np.isnan(scored("classes", logits, np.zeros(6, int), scores=scores)[1]["auc"])


def test_a_value_that_does_not_vary_has_no_part_in_the_correlations():
    values = np.arange(12, dtype=np.float32).reshape(6, 2)
    assert scored("values", values, values * [1, 0])[1]["pearson"] == pytest.approx(1)
    assert np.isnan(scored("values", values, values * 0)[1]["spearman"])


def test_a_score_that_does_not_exist_is_no_number_and_picks_no_epoch(capsys):
    x = np.arange(24, dtype=np.float32)[:, None] / 24
    np.savez("a.npz", x_train=x[:20], y_train=np.arange(20) % 2, x_val=x[20:], y_val=[1] * 4)
    command = ("data=arrays", "data.root=a.npz", "model.width=4", "trainer.max_epochs=3")
    watching = ("metrics=auc", "monitor.metric=val_auc", "callbacks=early_stopping")
    result = stoker.run(*command, *watching, "callbacks.early_stopping.patience=1", "run_dir=r")
    assert (
        result["metrics"]["val_auc"] is result["best_epoch"] is result["monitor"]["value"] is None
    )
    assert [row["val_auc"] for row in table("r/metrics.csv") if row["val_loss"]] == [""] * 3
    said = capsys.readouterr().out
    assert "val_auc n/a" in said and "as val_auc does not exist for these samples" in said


def test_kappa_asks_for_the_order_of_grades_that_are_words():
    command, truth = points()
    words = np.array(["low", "medium", "high"])
    arrays = {k: words[own] if k[0] == "y" else own for k, own in np.load("points.npz").items()}
    np.savez("points.npz", **arrays)
    command += (ALL, "trainer.max_epochs=1", "optim.lr=0.01")
    with pytest.raises(UserError, match=r"(?s)by name: high, low, medium.*data\.classes="):
        stoker.run(*command)
    result = stoker.run(*command, "data.classes=[low,medium,high]", "run_dir=run")
    assert_like_sklearn(result["metrics"], truth)
