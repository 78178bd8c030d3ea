"""Long-tailed data, the samplers and losses that correct for it, and the class reports."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchmetrics.functional import classification as reference

from stoker import UserError
from stoker.loading import Deferred, Weighted, long_tail
from stoker.loading.plan import Plan
from stoker.reports.classes import ClassReport
from stoker.reports.plots import legible
from stoker.training.class_scores import ClassScores, summarise
from stoker_project.module import Classifier

SIZES = np.array([4000, 0, 900, 99, 1])
LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(5), SIZES))


def drawn(sampler, epoch=0, seed=0, **share):
    plan = replace(Plan(LABELS, sampler, 50, seed, train=True), **share)
    return np.concatenate([step.rows for step in plan.steps(epoch)])


def assert_shares(rows, weights):
    expected = weights / weights.sum()
    error = np.sqrt(expected * (1 - expected) / len(rows))
    assert (abs(np.bincount(LABELS[rows], minlength=5) / len(rows) - expected) <= 4 * error).all()


@pytest.fixture(params=["within", "beyond"])
def either_side_of_torchs_limit(request, monkeypatch):
    if request.param == "beyond":
        monkeypatch.setattr("stoker.loading.plan.TORCH_LIMIT", 100)


@pytest.mark.usefixtures("either_side_of_torchs_limit")
@pytest.mark.parametrize(("power", "weights"), [(1, (SIZES > 0) * 1.0), (0.5, np.sqrt(SIZES))])
def test_drawn_shares_match_their_target(power, weights):
    rows = drawn(Weighted(power, num_samples=40_000))
    assert len(rows) == 40_000 and len(set(rows[LABELS[rows] == 3])) == 99
    assert_shares(rows, weights)


@pytest.mark.usefixtures("either_side_of_torchs_limit")
def test_without_replacement_no_sample_comes_twice():
    rows = drawn(Weighted(num_samples=600, replacement=False))
    assert len(set(rows)) == 600 and (LABELS[rows] == 3).sum() > 75
    with pytest.raises(UserError, match=r"sampler\.num_samples"):
        drawn(Weighted(replacement=False))


def test_more_samples_than_torch_takes():
    labels = (np.arange(2**24 + 1) < 10).astype(np.int8)
    rows = Weighted(num_samples=2000).order(labels, 0, np.random.default_rng(0))
    assert 900 < labels[rows].sum() < 1100


def test_draws_repeat_for_a_seed_and_differ_by_epoch_and_rank():
    first = drawn(Weighted())
    assert (first == drawn(Weighted())).all()
    assert (
        (first != drawn(Weighted(), epoch=1)).mean()
        > 0.8
        < (first != drawn(Weighted(), seed=1)).mean()
    )
    ranks = [drawn(Weighted(), rank=rank, ranks=2) for rank in (0, 1)]
    assert (np.stack(ranks, axis=1).ravel() == first).all()  # One draw, shared out.
    for rows in ranks:
        assert_shares(rows, (SIZES > 0) * 1.0)


def test_deferred_shuffles_and_then_balances():
    assert sorted(drawn(Deferred(epochs=10), epoch=6)) == list(range(5000))
    assert_shares(drawn(Deferred(epochs=10), epoch=7), (SIZES > 0) * 1.0)


def test_the_standard_cut_of_cifar():
    labels = np.arange(50_000) % 10
    sizes = np.bincount(labels[long_tail(labels, 100, seed=0)])
    assert (sizes[0], sizes[-1], sizes.sum()) == (5000, 50, 12_406)
    labels = np.arange(50_000) % 100
    assert len(long_tail(labels, 100, seed=0)) == 10_847


@pytest.mark.parametrize("correction", [None, "logit_adjustment", "class_weighting"])
@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_a_corrected_loss_is_lowest_for_a_network_that_favours_no_class(correction):
    settings = {correction: 1} if correction else {}
    module = Classifier(torch.nn.Identity(), None, 2, [9, 1], **settings)
    logits = torch.zeros(2, requires_grad=True)
    module.training_step((logits.expand(10, 2), torch.tensor([0] * 9 + [1]))).backward()
    assert logits.grad[0].item() == pytest.approx(0 if correction else -0.4, abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=60))
def test_scores_agree_with_torchmetrics(pairs):
    guesses, labels = torch.tensor(pairs).T
    metric = ClassScores(6)
    metric.update(torch.eye(6)[guesses], labels)
    counts = metric.compute()
    scores = summarise(counts, [1, 2, 3, 6, 5, 4])
    assert torch.equal(
        counts["confusion"], reference.multiclass_confusion_matrix(guesses, labels, 6)
    )
    assert scores["macro_f1"] == pytest.approx(
        float(reference.multiclass_f1_score(guesses, labels, 6))
    )
    recall = reference.multiclass_recall(guesses, labels, 6, average=None)
    for name, members in {
        "balanced": range(6),
        "head": [3, 4],
        "middle": [5, 2],
        "tail": [0, 1],
    }.items():
        present = [label for label in members if label in labels]
        expected = pytest.approx(float(recall[present].mean())) if present else None
        assert scores.get(f"{name}_accuracy") == expected


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.plots
@pytest.mark.slow
def test_plots_of_many_classes_show_no_empty_boxes():
    names = [f"类别{number}" for number in range(99)] + ["\U0010fffd\U000e0fff"]
    metric = ClassScores(100)
    metric.update(torch.eye(100), torch.arange(100))
    counts = {name: values.numpy() for name, values in metric.compute().items()}
    ClassReport(names, [*range(1, 101)], [5] * 100, {}, "test", counts).write(Path())
    assert legible(names)[0][-1] == "#99" and Image.open("confusion.png").width > 1500
