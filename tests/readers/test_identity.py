"""A sample is known by its content: in hold-outs, from a checkpoint, on a resume and in a sweep."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.core.hashing import digest_of, row_digests
from stoker.samples.hold_out import HoldOut, SplitHistory, Splitter

from fixtures import (
    PLANTED,
    TRAIN_PY,
    datamodule,
    python,
    result_of,
    same_weights,
    stop,
    stopping_at,
    table,
)

X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
Y = np.arange(60) % 2
RUN = ("data=arrays", "data.root=a.npz", "model.width=4", "loader.batch_size=8")
ONE_EPOCH = (*RUN, "trainer.max_epochs=1")


def firsts(data, split):
    """The first number of each sample that a split serves."""
    return [x for batch in data.dataloader(split) for x in batch["input"][:, 0].tolist()]


def trained_on(run):
    return set(stoker.load(run).stored.seen("score").trained.tolist())


def test_a_digest_follows_the_contents_and_not_the_layout():
    assert np.array_equal(row_digests(np.asfortranarray(X)), row_digests(X))
    assert len({*row_digests(np.concatenate([X, X]))}) == 60
    assert digest_of(b"ab", b"c") != digest_of(b"a", b"bc")


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=8, max_size=60),
    st.sampled_from([(0.3, None, 0), (0.1, 2, 1)]),
    st.sets(st.integers(0, 30), max_size=10),
)
def test_neither_a_copy_nor_an_inherited_sample_validates(rows, settings, inherited):
    keys, labels = np.array([(31, 0), (32, 0), (33, 0), (34, 0), *rows]).T
    seen = SplitHistory(inherited=np.array([*inherited], np.uint64))
    try:
        held = HoldOut(Splitter(*settings, seed=0), seen).held(labels, keys.astype(np.uint64))
    except UserError as error:
        assert inherited and "trained on every sample" in str(error)
    else:
        assert not {*keys[held]} & ({*keys[~held]} | inherited)


@pytest.mark.parametrize("keys", [["data.val_share=0.3"], ["data.folds=3", "data.fold=1"]], ids=str)
def test_identical_rows_of_an_array_stay_on_one_side(keys):
    np.savez("a.npz", x=np.tile(X, (2, 1)), y=np.tile(Y, 2))
    data = datamodule(None, *RUN, *keys)
    train, val = firsts(data, "train"), firsts(data, "val")
    assert 30 <= len(val) <= 42 and len(train + val) == 120 and not {*train} & {*val}


def test_rows_that_the_given_splits_share_are_counted():
    np.savez("a.npz", x_train=X[:40], y_train=Y[:40], x_val=X[35:50], y_val=Y[35:50])
    assert datamodule(None, *RUN).summary.overlap == {"val": 5}


def test_the_version_of_the_data_follows_its_samples_and_targets_and_not_its_files():
    def version(x, y):
        np.savez("a.npz", x=x, y=y)
        return datamodule(None, *RUN).splits.version

    edited = X.copy()
    edited[31, 2] += 1
    assert version(X, Y) == version(X, Y)
    assert len({version(*own) for own in [(X, Y), (edited, Y), (X, 1 - Y), (X, X[:, 0])]}) == 4


def test_a_run_from_a_checkpoint_validates_on_nothing_that_it_was_trained_on(capsys):
    np.savez("a.npz", x=X[:40], y=Y[:40])
    stoker.run(*ONE_EPOCH, "data.val_share=0", "run_dir=first")
    with pytest.raises(UserError, match="trained on every sample that this run would validate on"):
        stoker.run(*ONE_EPOCH, "checkpoint=first")

    np.savez("a.npz", x=X[::-1], y=Y[::-1], x_test=X[:4], y_test=Y[:4])
    folds = ("data.folds=2", "data.fold=0", "seed=5")
    result = stoker.run(*ONE_EPOCH, *folds, "checkpoint=first", "run_dir=second")
    held = [int(row["row"]) for row in table("second/held_out.csv")]
    assert held and max(held) < 20  # The new samples come first.
    assert result["trained_on"] == 4 and "4 of the 4 test samples" in capsys.readouterr().err


@pytest.mark.slow
def test_what_a_checkpoint_inherited_passes_on_to_the_next():
    for number, rows in enumerate([slice(0, 20), slice(20, 40)]):
        np.savez("a.npz", x=X[rows], y=Y[rows])
        start = ["checkpoint=run0"] * number
        stoker.run(*ONE_EPOCH, "data.val_share=0", *start, f"run_dir=run{number}")
    np.savez("a.npz", x_train=X[50:], y_train=Y[50:], x_val=X[:50], y_val=Y[:50])
    data = stoker.run(*ONE_EPOCH, "checkpoint=run1")["data"]
    assert data["counts"]["val"] == 10 and [*data["left_out"].values()] == [40]


@pytest.mark.slow
def test_a_dataset_keeps_its_hold_out_under_another_seed():
    folds = (*PLANTED, "loader=single", "trainer.max_epochs=1", "data.folds=2", "data.fold=0")
    stoker.run(*folds, "run_dir=first")
    stoker.run(*folds, "seed=3", "checkpoint=first", "run_dir=second")
    first, second = (
        {row["row"] for row in table(f"{r}/held_out.csv")} for r in ("first", "second")
    )
    assert second and second <= first


@pytest.mark.slow
def test_a_resume_after_a_copy_or_a_touch_says_nothing(capsys):
    np.savez("a.npz", x=X, y=X[:, 0] > 0)
    command = (*RUN, "trainer.max_epochs=2", "optim.lr=0.1")
    stoker.run(*command, "run_dir=whole")
    stop(*command, "run_dir=cut", stopping_at(3))
    os.utime(shutil.move("a.npz", "b.npz"), (1, 1))
    capsys.readouterr()
    stoker.run("resume=cut", "data.root=b.npz")
    assert not capsys.readouterr().err and same_weights("whole", "cut")


@pytest.mark.slow
def test_a_resume_on_changed_data_never_trains_on_a_held_out_sample(capsys):
    np.savez("a.npz", x=X, y=Y)
    stop(*RUN, "trainer.max_epochs=2", "data.val_share=0.3", "run_dir=run", stopping_at(7))
    before, order = trained_on("run"), np.argsort(X[:, 1])
    np.savez("a.npz", x=X[order] + 1, y=Y[order])
    with pytest.raises(UserError, match="could train on edited copies"):
        stoker.run("resume=run")
    np.savez("a.npz", x=X[order], y=Y[order])
    stoker.run("resume=run")
    assert trained_on("run") == before and "data has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resume_refuses_to_train_on_its_own_validation_split():
    np.savez("a.npz", x_train=X[:30], y_train=Y[:30], x_val=X[30:], y_val=Y[30:])
    stop(*RUN, "trainer.max_epochs=2", "run_dir=run", stopping_at(5))
    np.savez("a.npz", x_train=X[30:], y_train=Y[30:], x_val=X[:30], y_val=Y[:30])
    with pytest.raises(UserError, match="30 samples that it held out would now train"):
        stoker.run("resume=run")


def sweep(*overrides):
    """The folders of the jobs in the table, and how many of them had finished earlier."""
    ran = python(TRAIN_PY, "-m", *ONE_EPOCH, *overrides, "run_dir=s")
    assert ran.returncode == 0, ran.stderr
    return {row["job"] for row in table("s/sweep.csv")}, ran.stdout.count("finished earlier")


@pytest.mark.slow
def test_a_sweep_runs_a_job_anew_if_its_targets_changed_and_not_if_they_were_saved_again():
    for scale, expected in [(1, ({"0"}, 0)), (1, ({"0"}, 1)), (1000, ({"1"}, 0))]:
        np.savez("a.npz", x=X, y=scale * X[:, 0])
        assert sweep() == expected
    errors = [result_of(f"s/{job}")["metrics"]["val_mae"] for job in "01"]
    assert errors[1] == pytest.approx(1000 * errors[0], rel=1e-3)


@pytest.mark.slow
def test_a_sweep_runs_a_job_anew_if_its_starting_checkpoint_changed():
    np.savez("a.npz", x=X, y=Y)
    for rate, expected in [(0.1, ({"0"}, 0)), (None, ({"0"}, 1)), (0.2, ({"1"}, 0))]:
        if rate:
            stoker.run(*ONE_EPOCH, f"optim.lr={rate}", f"run_dir=start{rate}")
            shutil.copy(f"start{rate}/checkpoints/best.ckpt", "start.ckpt")
        Path("start.ckpt").touch()
        assert sweep("checkpoint=start.ckpt") == expected


@pytest.mark.slow
def test_an_out_of_fold_table_has_the_folds_of_one_partition():
    np.savez("a.npz", x=X, y=Y)
    sweep("data.folds=2", "data.fold=0")
    np.savez("a.npz", x=np.roll(X, 7, axis=0), y=np.roll(Y, 7))
    assert sweep("data.folds=2", "data.fold=0,1")[1] == 0
    assert [int(row["row"]) for row in table("s/out_of_fold.csv")] == [*range(60)]
