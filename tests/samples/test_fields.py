"""`Samples`, its fields, and a field of one's own, through `stoker.DataLoader` and in a run."""

import inspect
import os
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataLoader, Samples, UserError, fields

from fixtures import (
    PROJECT,
    same_batches,
    slow,
    table,
    write_recordings,
    write_wav,
)
from own_fields import Audio, sounds


@pytest.fixture
def recordings(tmp_path):
    return write_recordings(tmp_path)


class Made(fields.Field):
    """Each value is what a function makes of its source."""

    def __init__(self, sources, make=np.atleast_1d):
        super().__init__(sources)
        self.make = make

    def read(self, source):
        return self.make(source)

    def batch(self, values, rng):
        return torch.from_numpy(np.stack(values) + rng.random((len(values), 1)) * self.training)


def test_the_manual_shows_this_very_field_and_it_is_short():
    source = inspect.getsource(Audio)
    assert source in (PROJECT / "docs/fields.md").read_text("utf-8")
    assert len(source.splitlines()) < 40


def test_a_field_of_ones_own_is_read_once_and_again_after_a_change(recordings, monkeypatch):
    def reads(length=16):
        opened.clear()
        return sounds(recordings, length), len(opened)

    opened, real_open = [], wave.open
    monkeypatch.setattr(wave, "open", lambda *given: opened.append(given) or real_open(*given))
    assert reads()[1] == reads()[1] == 44
    assert not [*Path(os.environ["STOKER_CACHE"]).glob("run-*")]
    monkeypatch.setattr(Audio, "version", 1)
    assert reads()[1] == 44 and reads()[1] == reads(length=8)[1] == 4
    monkeypatch.setattr(Audio, "version", 2)
    assert reads()[1] == 44
    write_wav(recordings / "high/02.wav", [16384] * 14)
    samples, count = reads()
    assert count == 44 and samples[1]["input"].tolist() == [0.5] * 14 + [0] * 2
    assert samples.name(1) == str(recordings / "high/02.wav") and samples.classes == ["high", "low"]


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 3},
        {"persistent_workers": True, "num_workers": 2},
        slow({"multiprocessing_context": "spawn", "num_workers": 1}),
    ],
    ids=str,
)
def test_its_batches_do_not_depend_on_the_workers_and_resume_exactly(recordings, settings):
    samples = sounds(recordings, 16)
    inline = DataLoader(samples, 8, shuffle=True, num_workers=0, seed=0)
    epochs = [list(inline), list(inline)]
    assert not same_batches(*epochs)
    with DataLoader(samples, 8, shuffle=True, seed=0, **settings) as first:
        assert same_batches(list(first), epochs[0])
        next(iter(first))
        state = first.state_dict()
    second = DataLoader(samples, 8, shuffle=True, num_workers=0, seed=0)
    second.load_state_dict(state)
    assert same_batches(list(second), epochs[1][1:])


def test_only_training_is_augmented(recordings):
    samples = sounds(recordings, 16)
    middles = torch.stack([samples[row]["input"] for row in range(40)])
    assert torch.equal(next(iter(DataLoader(samples, 40)))["input"], middles)
    drawn = next(iter(DataLoader(samples, 40, shuffle=True)))
    assert not torch.equal(drawn["input"], middles[drawn["index"]])


def run_on(recordings):
    given = (f"+data.train.folder={recordings}", "+data.train.length=16", "model.width=8")
    return ("data=custom", "data.train._target_=own_fields.sounds", *given, "loader.batch_size=8")


def test_a_run_learns_from_it_and_names_its_files(recordings):
    folds = ("data.folds=4", "data.fold=1", "optim.lr=0.05", "trainer.max_epochs=3")
    result = stoker.run(*run_on(recordings), *folds, "run_dir=r")
    assert result["metrics"]["val_accuracy"] == 1 and result["data"]["class_counts"] == [15, 15]
    held = table("r/held_out.csv")
    assert [Path(row["input"]).parent.name for row in held] == [row["label"] for row in held] != []


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "metric"), [("tags", "val_map"), ("values", "val_spearman")])
def test_a_run_learns_the_tags_or_values_of_samples(kind, metric, monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 2))
    label = fields.Values(1000 * x) if kind == "values" else fields.Tags(map(np.flatnonzero, x > 0))
    monkeypatch.setattr("own_fields.sounds", lambda: Samples(input=fields.Values(x), label=label))
    command = ("data=custom", "data.train._target_=own_fields.sounds", "loader.batch_size=16")
    assert stoker.run(*command, "optim.lr=0.01", "model.width=16")["metrics"][metric] > 0.95


def test_fields_that_draw_alike_stay_aligned():
    batch = next(iter(DataLoader(Samples(a=Made(range(9)), b=Made(range(9))), 9, shuffle=True)))
    assert torch.equal(batch["a"], batch["b"]) and (batch["a"] % 1 > 0).all()


def test_the_cache_notices_a_change_in_the_middle_of_a_large_source():
    sources = [torch.zeros(2000) for _ in range(9)]
    Samples(a=Made(sources))
    sources[4][1000] = 7
    assert Samples(a=Made(sources))[4]["a"][1000] == 7


def test_labels_are_numbered_and_served_as_a_run_serves_them():
    samples = Samples(
        label=fields.Classes(np.array([10, 9, 10])),
        grade=fields.Classes(["low", "high", "low"], classes=["low", "medium", "high"]),
        tags=fields.Tags([["b", "a"], [], ["b"]]),
        size=fields.Values([[1.5, np.nan], [2, 3], [4, 5]]),
    )
    [batch] = DataLoader(samples, 3)
    assert samples.classes == ["9", "10"] and batch["label"].tolist() == [1, 0, 1]
    assert batch["grade"].tolist() == [0, 2, 0]
    assert batch["tags"].tolist() == [[1, 1], [0, 0], [0, 1]]
    assert batch["size"].nan_to_num(-1).tolist() == [[1.5, -1], [2, 3], [4, 5]]


@given(
    st.lists(st.tuples(st.integers(0, 15), st.integers(0, 5)), min_size=2, max_size=40),
    st.booleans(),
    st.integers(0, 9),
)
def test_a_split_keeps_copies_and_groups_together_and_every_index(rows, is_grouped, seed):
    values, groups = np.array(rows).T
    samples = Samples(value=Made(values), label=fields.Classes(values % 2, classes=[0, 1]))
    train, val = samples.split(0.3, seed, groups if is_grouped else None)
    sides = [[int(part[row]["index"]) for row in range(len(part))] for part in (train, val)]
    assert not {*values[sides[0]]} & {*values[sides[1]]}
    assert not (is_grouped and {*groups[sides[0]]} & {*groups[sides[1]]})
    assert is_grouped or sorted(sides[0] + sides[1]) == [*range(len(rows))]
    for batch in DataLoader(train, 8, num_workers=0):
        assert batch["value"][:, 0].tolist() == values[batch["index"].numpy()].tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Samples(a=Made(range(3)), b=Made(range(4))), "`a` has 3, `b` has 4"),
        (lambda: Samples(label=["cat", "dog"]), "`label` is a list, not a field"),
        (lambda: Samples(a=Made(range(9), lambda n: [n or 0.5])), "int64 .* for sample 1"),
        (lambda: Samples(a=Made(range(3), str)), "Return an array of numbers"),
        (
            lambda: Samples(a=Made(range(3), lambda n: [*os.urandom(9)])),
            "a different value each time",
        ),
        (lambda: fields.Classes(["a", None]), "None for sample 1"),
        (lambda: fields.Classes(["a", "c"], classes=["a", "b"]), "given c, which its `classes`"),
        (lambda: fields.Tags(["a b"]), "Give it a list"),
        (lambda: fields.Tags(np.eye(3)), "a row of marks"),
        (lambda: fields.Values([1, np.nan]), "NaN or infinity for sample 1"),
        (lambda: DataLoader(Samples(a=Made(range(3))), augment="cifar"), "an Image field"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UserError, match=message):
        make()


def test_a_file_that_cannot_be_read_is_named(recordings):
    (recordings / "low/13.wav").write_bytes(b"no sound at all")
    with pytest.raises(wave.Error, match=r"while Audio read .*13\.wav"):
        sounds(recordings)


def test_values_tell_samples_apart_where_nothing_else_does():
    rows = np.repeat(np.arange(10.0), 2)
    samples = Samples(input=fields.Values(rows), label=fields.Classes(rows.astype(int) % 2))
    train, val = (set(rows[part.rows]) for part in samples.split(val_share=0.4))
    assert val and not train & val
    assert not set(Samples(input=fields.Values(rows + 10)).ids()) & set(samples.ids())


class Mapped(fields.Field):
    def __init__(self, numbers, function):
        super().__init__(numbers)
        self.function = function

    def read(self, number):
        return np.array([self.function(number)])

    def batch(self, values, rng):
        return {"mapped": torch.tensor(np.array(values))}


def test_a_field_with_no_version_never_gets_the_values_of_another():
    kept = [Samples(x=Mapped(range(90), lambda n, k=k: k * (n == 8))) for k in (2, 3)]
    assert [samples[8]["mapped"] for samples in kept] == [2, 3]


def test_words_are_not_taken_for_paths():
    class Letters(Mapped):
        version = 1

    for name in ("a", "b"):
        Path(name).touch()
        Samples(x=Letters([".", "word"], len))
    assert len([*Path(os.environ["STOKER_CACHE"]).glob("values-*/")]) == 1


def test_a_field_that_is_added_later_is_stored_and_may_not_hide_another():
    samples = Samples(label=fields.Classes([0, 1, 0])).with_field("x", Mapped(range(3), abs))
    assert samples.fields["x"].entry.rows == 3
    with pytest.raises(UserError, match="another field adds the same key"):
        samples.with_field("mapped", fields.Values([1, 2, 3]))[0]


def test_a_model_of_ones_own_field_predicts_without_its_training_data(recordings):
    train = ("data.train._target_=own_fields.sounds", f"+data.train.folder={recordings}")
    stoker.run("data=custom", *train, "trainer.max_epochs=1", "run_dir=run")
    new = recordings.rename(recordings.with_name("new"))
    test = ("+data.test._target_=own_fields.sounds", f"+data.test.folder={new}")
    assert len(table(stoker.run("task=predict", "checkpoint=run", *test)["predictions"])) == 40
