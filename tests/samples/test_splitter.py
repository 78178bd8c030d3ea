"""Hold-outs and folds keep every unit whole, and every class in training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.samples.hold_out import Splitter, is_among

from fixtures import PLANTED, datamodule

rows = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1, max_size=150)
seeds = st.integers(0, 99)


@given(rows, st.floats(0, 0.9), seeds)
def test_a_hold_out_divides_no_unit_and_takes_no_class_from_training(rows, share, seed):
    labels, units = np.array(rows).T
    held = Splitter(share, None, 0, seed).held(labels, units.astype(np.uint64))
    assert not set(units[held]) & set(units[~held])
    assert set(labels[~held]) == set(labels)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=150), st.floats(0, 0.9), seeds)
def test_with_no_repeats_the_units_change_nothing(labels, share, seed):
    labels, splitter = np.array(labels), Splitter(share, None, 0, seed)
    units = np.random.default_rng(seed).permutation(len(labels)).astype(np.uint64)
    assert np.array_equal(splitter.held(labels, units), splitter.held(labels))


def test_one_repeat_changes_only_its_own_side():
    labels, splitter = np.zeros(500, int), Splitter(0.2, None, 0, 0)
    held, units = splitter.held(labels), np.arange(500, dtype=np.uint64)
    units[held.argmax()] = units[held.argmin()]
    assert np.flatnonzero(splitter.held(labels, units) != held).tolist() == [held.argmax()]


def test_the_hold_out_of_a_seed_is_that_of_the_first_release():
    held = Splitter(0.2, None, 0, 7).held(np.arange(30) % 3)
    assert np.flatnonzero(held).tolist() == [1, 6, 17, 21, 25, 26]


@given(rows, st.integers(2, 5), seeds)
def test_each_row_validates_in_one_fold_along_with_its_unit(rows, folds, seed):
    labels, units = np.array(rows).T
    splitters = [Splitter(0.1, folds, fold, seed) for fold in range(folds)]
    if len(set(units)) < folds:
        with pytest.raises(UserError, match="Ask for fewer"):
            splitters[0].held(labels, units)
        return
    held = np.array([splitter.held(labels, units) for splitter in splitters])
    assert (held.sum(axis=0) == 1).all() and held.any(axis=1).all()
    assert not any(set(units[own]) & set(units[~own]) for own in held)


@given(st.lists(st.integers(0, 3), min_size=5, max_size=150), st.integers(2, 5), seeds)
def test_folds_share_out_each_class_evenly(labels, folds, seed):
    labels = np.array(labels)
    held = [Splitter(0.1, folds, fold, seed).held(labels) for fold in range(folds)]
    assert np.ptp([np.bincount(labels[own], minlength=4) for own in held], axis=0).max() <= 1


@given(st.lists(st.integers(0, 50)), st.lists(st.integers(0, 50)))
def test_is_among_agrees_with_numpy(values, others):
    values, others = np.array(values, np.uint64), np.array(others, np.uint64)
    assert np.array_equal(is_among(values, others), np.isin(values, others))


def test_a_fold_needs_enough_folds():
    with pytest.raises(UserError, match=r"data\.fold=3 needs data\.folds=4"):
        datamodule(None, *PLANTED, "data.folds=3", "data.fold=3")


def test_arrays_and_datasets_have_folds(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(30.0)[:, None], y=np.arange(30) % 2)
    found = []
    for fold in range(3):
        data = datamodule(tmp_path / "a.npz", "data=arrays", "data.folds=3", f"data.fold={fold}")
        found += [
            value for batch in data.val_dataloader() for value in batch["input"][:, 0].tolist()
        ]
    assert sorted(found) == list(range(30))
    counts = datamodule(None, *PLANTED, "data.folds=2").summary.counts
    assert counts["train"] == counts["val"] > 0


def test_eval_knows_the_rows_of_an_array_that_it_was_trained_on():
    np.savez("a.npz", x=np.arange(30.0)[:, None], y=np.arange(30) % 2)
    np.savez("b.npz", x=np.arange(30.0)[:, None] + 0.5, y=np.arange(30) % 2)
    stoker.run("data=arrays", "data.root=a.npz", "trainer.max_epochs=1", "run_dir=run")
    scored = [stoker.run("task=eval", "checkpoint=run", f"input={name}.npz") for name in "ab"]
    assert [result["trained_on"] for result in scored] == [26, 0]


def test_a_run_cannot_resume_on_another_fold():
    np.savez("a.npz", x=np.arange(40.0)[:, None], y=np.arange(40) % 2)
    stoker.run(
        "data=arrays", "data.root=a.npz", "data.folds=2", "trainer.max_epochs=1", "run_dir=r"
    )
    with pytest.raises(UserError, match="hold-out changed from fold 0 of 2 to fold 1 of 2"):
        stoker.run("resume=r", "data.fold=1")
    other = stoker.run("task=eval", "checkpoint=r", "data.fold=1")
    assert other["trained_on"] == other["data"]["counts"]["val"] == 20
