from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stoker.loading import Sequential, Shuffle
from stoker.loading.plan import Plan
from stoker.samples.hold_out import Splitter

counts, sizes, seeds = st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**32 - 1)


def plan(count, batch_size, seed=0, train=True, drop_last=False):
    sampler = Shuffle() if train else Sequential()
    return Plan(np.zeros(count, int), sampler, batch_size, seed, train, drop_last)


def listed(steps):
    return [(step.rows.tolist(), step.seed) for step in steps]


@given(counts, sizes, seeds)
def test_an_epoch_has_every_row_once_and_no_batch_of_one(count, batch_size, seed):
    made = plan(count, batch_size, seed)
    batches = [step.rows for step in made.steps(3)]
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert [len(rows) for rows in batches] == made.batch_sizes()
    assert len(batches) == len(made)
    assert min(made.batch_sizes()) > 1 or 1 in (count, batch_size)
    assert max(made.batch_sizes()) <= batch_size or batch_size == 2


@given(counts, sizes, st.booleans())
def test_evaluation_is_in_order_drops_nothing_and_never_changes(count, batch_size, drop_last):
    made = plan(count, batch_size, train=False, drop_last=drop_last)
    assert np.concatenate([step.rows for step in made.steps(0)]).tolist() == list(range(count))
    assert listed(made.steps(0)) == listed(made.steps(7))


@given(counts, sizes, seeds, st.integers(0, 30))
def test_an_epoch_can_start_from_any_step(count, batch_size, seed, start):
    made = plan(count, batch_size, seed)
    assert listed(made.steps(2, start)) == listed(made.steps(2))[start:]


def test_drop_last_keeps_whole_batches_but_never_leaves_none():
    assert plan(21, 8, drop_last=True).batch_sizes() == [8, 8]
    assert plan(5, 8, drop_last=True).batch_sizes() == [5]
    assert plan(17, 8).batch_sizes() == [8, 5, 4]


def test_neighbouring_seeds_and_epochs_share_no_order_or_batch_seed():
    epochs = [listed(plan(64, 8, seed).steps(epoch)) for seed in range(4) for epoch in range(4)]
    assert len({tuple(rows) for steps in epochs for rows, _ in steps}) == 16 * 8
    assert len({seed for steps in epochs for _, seed in steps}) == 16 * 8


def hold_out(labels, share, seed):
    held = Splitter(share, None, 0, seed).held(labels)
    return np.flatnonzero(~held), np.flatnonzero(held)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.floats(0, 0.99), seeds)
def test_the_hold_out_is_stratified_and_leaves_every_class_in_training(labels, share, seed):
    labels = np.array(labels)
    kept, held = hold_out(labels, share, seed)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert (
        abs(np.bincount(labels[held], minlength=6) - np.bincount(labels, minlength=6) * share).max()
        <= 1
    )
    assert share > 0 or not len(held)


def test_the_hold_out_follows_the_seed():
    labels = np.arange(100) % 2
    first, again, other = (hold_out(labels, 0.2, seed)[1].tolist() for seed in (0, 0, 1))
    assert first == again != other


@given(counts, sizes, st.integers(1, 5), st.booleans(), st.booleans())
def test_ranks_share_out_one_plan(count, batch_size, ranks, train, bucket):
    lengths = np.arange(count) % 7 if bucket else None
    whole = replace(plan(count, batch_size, train=train), ranks=ranks, lengths=lengths)
    shares = [replace(whole, rank=rank) for rank in range(ranks)]
    steps = [step for share in shares for step in share.steps(1)]
    assert sorted(np.concatenate([step.rows for step in steps])) == list(range(count))
    assert [len(step.rows) for step in steps] == [n for s in shares for n in s.batch_sizes()]
    assert len({step.seed for step in steps}) == len(steps)
    if train and count >= ranks:
        assert len({len(share) for share in shares}) == 1
    if train and count >= 2 * ranks and batch_size > 1:
        assert min(len(step.rows) for step in steps) > 1


def test_buckets_differ_each_epoch_and_drop_no_length_by_preference():
    made = replace(plan(1003, 8, drop_last=True), lengths=np.arange(1003))
    first, second = ([step.rows for step in made.steps(epoch)] for epoch in (0, 1))
    assert np.mean([np.ptp(rows) for rows in first]) < 100
    assert not {frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}
    assert np.diff([rows[0] for rows in first[:20]]).min() < 0  # Not from short to long.
    assert min(set(range(1003)) - set(np.concatenate(first))) < 900
