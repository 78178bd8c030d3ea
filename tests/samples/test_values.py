"""Values keep their digits, and a gap in one of several has no part in any loss or score."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.core.console import figure
from stoker.reports.files import number
from stoker.samples.labels import parse_values, tag_set
from stoker.training import loss_without_gaps
from stoker.training.scores import value_scores

from fixtures import predict, slow, table

X = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32)
RUN = ("data=arrays", "data.root=a.npz", "model.depth=0", "optim.lr=0.1", "loader.batch_size=16")


@given(st.floats(1e-9, 1e12))
def test_a_number_survives_the_way_in_and_the_way_out(value):
    for text in (repr(value), f"{value:.16E}".replace("E+", "E")):
        assert parse_values([text], "a.csv") == {text: [value]}
    assert float(number(np.float64(value))) == value
    assert float(figure(value)) == pytest.approx(value, rel=5e-3)


@pytest.mark.parametrize(("middle", "spread"), [(1e12, 10), slow(0, 1e-9), slow(1234567.89, 0.1)])
def test_values_of_any_size_are_learnt_shown_and_written(middle, spread, capsys):
    truth = middle + spread * X[:, 0].astype(np.float64)
    np.savez("a.npz", x=X, y=truth)
    np.save("new.npy", X)
    error = stoker.run(*RUN, "trainer.max_epochs=5", "run_dir=run")["metrics"]["val_mae"]
    assert 0 < error < 0.1 * spread
    shown = (
        capsys.readouterr().out.partition("result")[2].partition("val_mae ")[2].partition(",")[0]
    )
    assert float(shown) == pytest.approx(error, rel=5e-3)
    written = np.array([float([*row.values()][1]) for row in predict("run", "new.npy")])
    assert np.abs(written - truth).mean() < 0.1 * spread
    assert {float(row["label"]) for row in table("run/mistakes.csv")} <= {*truth.tolist()}


def test_gaps_are_read_as_people_write_them():
    labels = [tag_set(["1.5", gap]) for gap in ("", "NA", "n/a", "NaN")]
    assert np.array_equal(
        [*parse_values(labels, "a").values()], [[1.5, np.nan]] * 4, equal_nan=True
    )
    with pytest.raises(UserError, match="needs numbers, and a has 'NA'"):
        parse_values(["NA"], "a")


def test_a_gap_has_no_part_in_the_loss_or_the_scores():
    outputs = torch.tensor([[1.0, 9], [2, 3], [5, 1]], requires_grad=True)
    truth = torch.tensor([[0, np.nan], [2, 5], [3, 2]])
    loss = loss_without_gaps(torch.nn.MSELoss(), outputs, truth)
    loss.backward()
    assert loss.item() == pytest.approx((1 + 0 + 4 + 4 + 1) / 5) and outputs.grad[0, 1] == 0
    assert value_scores(outputs.detach(), truth)["mae"].tolist() == [1, 1.5]


@pytest.mark.slow
@pytest.mark.parametrize("module", ["classifier", "regressor"])
def test_every_row_trains_although_a_third_have_a_gap(module):
    truth = X.copy()
    truth[::3, 1] = np.nan
    np.savez("a.npz", x=X, y=truth)
    result = stoker.run(*RUN, f"module={module}", "trainer.max_epochs=5")
    assert sum(result["data"]["counts"].values()) == 200 and result["metrics"]["val_mae"] < 0.1
