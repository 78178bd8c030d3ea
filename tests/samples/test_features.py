"""Further columns become numbers: standardised, or one-hot, and with their gaps marked."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import UserError
from stoker.readers.labelling import coded
from stoker.samples.features import Cells, encoded, learnt_encoding


def learnt(cells):
    return learnt_encoding("c", Cells(*coded(cells)), "a.csv")


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=2, unique=True),
    st.sampled_from(["", "NA", "?"]),
)
def test_numbers_are_standardised_and_a_gap_is_marked(numbers, gap):
    cells = [*map(str, numbers), str(numbers[0]), gap]
    rows = encoded(learnt(cells), cells, "a.csv")
    assert (rows[:-1, 0].mean(), rows[:-1, 0].std()) == pytest.approx((0, 1), abs=1e-4)
    assert not rows[:-1, 1].any() and rows[-1].tolist() == [0, 1]


def test_categories_are_one_hot_and_a_new_one_is_a_gap():
    rows = encoded(learnt(["m", "f", "none", ""]), ["f", "none", "", "x"], "new.csv")
    assert np.array_equal(rows, np.eye(4)[[0, 2, 3, 3]])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "3 kg"], "holds numbers, but one cell is '3 kg'"),
        (["1", "2", "1,000"], "holds numbers, but one cell is '1,000'"),
        (["", "NA"], "is empty"),
        ([f"id{n}" for n in range(201)], "201 different cells"),
    ],
)
def test_a_column_that_cannot_be_encoded_is_named(cells, message):
    with pytest.raises(UserError, match=f"The column c of a.csv .*{message}"):
        learnt(cells)
