"""Tags are read as people write them, and classes that look like something else stop the run."""

import json
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError
from stoker.readers.labelling import Written, labelling_for_training
from stoker.samples.labels import TagFormat, TagTable

from fixtures import TRAIN_PY, python, write
from text_fixtures import as_csv, reviews

TEXTS = [text for text, _ in reviews(40)]
MARKS = [[number >> place & 1 for place in range(3)] for number in range(40)]
NAMES = ["a", "b", "c"]
TINY = ("data=text", "model=text_scratch", "model.width=4", "trainer.max_epochs=1")


def in_one_column(cell):
    return as_csv([(text, cell(marks)) for text, marks in zip(TEXTS, MARKS, strict=True)])


def in_columns(no, yes):
    rows = zip(TEXTS, MARKS, strict=True)
    return as_csv([(t, *((no, yes)[m] for m in marks)) for t, marks in rows], ("text", *NAMES))


def named(marks):
    return [name for name, mark in zip(NAMES, marks, strict=True) if mark]


FORMS = {
    "spaces": (in_one_column(lambda marks: " ".join(named(marks))), ["data.targets=tags"]),
    "a row of marks": (in_one_column(str), []),
    "a row of signs": (in_one_column(lambda marks: " ".join(str(2 * m - 1) for m in marks)), []),
    "columns of signs": (in_columns(-1, 1), []),
    "columns with blanks": (in_columns("", "1.0"), []),
    "a JSON row of marks": (
        "\n".join(json.dumps({"text": t, "labels": m}) for t, m in zip(TEXTS, MARKS, strict=True)),
        [],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(load_text, form):
    text, keys = FORMS[form]
    path = write(Path("../a.jsonl" if "JSON" in form else "../a.csv"), text)
    data = load_text(path, "sampler=sequential", "data.bucket=false", *keys)
    assert torch.cat([batch["label"] for batch in data.train_dataloader()]).tolist() == MARKS


@given(st.lists(st.sets(st.integers(0, 5)), min_size=1), st.randoms())
def test_the_table_of_tags_is_a_dense_one_to_its_readers(sets, random):
    dense = np.array([[tag in own for tag in range(6)] for own in sets], np.uint8)
    rows = np.array(random.choices(range(len(sets)), k=7))
    for tags in (TagTable.of_lists([*map(sorted, sets)], 6), TagTable.of_marks(dense)):
        assert np.array_equal(tags[rows], dense[rows])
        assert tags.counts(np.ones(len(sets))).tolist() == dense.sum(axis=0).tolist()


def test_memory_follows_the_tags_that_are_set():
    labels = [f"{n};{n + 1}" for n in range(10_000)]
    tracemalloc.start()
    targets = labelling_for_training("tags", {"train": Written(labels, "a")}, TagFormat(";")).field
    targets.table.strata()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(targets.classes) == 10_001 and peak < 2000 * len(labels)


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        ([18 + 3 * (n % 25) for n in range(100)], "look like measured numbers"),
        ([f"order {n:x}z" for n in range(100)], "as ids or measurements do"),
    ],
)
def test_classes_that_are_something_else_stop_until_they_are_typed(load_text, labels, found):
    path = write(Path("../a.csv"), as_csv([(f"text {n}", own) for n, own in enumerate(labels)]))
    with pytest.raises(UserError, match=found):
        load_text(path)
    assert len(load_text(path, "data.targets=classes").classes) == len({*labels})


def test_many_numbered_classes_go_on(load_text):
    path = write(Path("../a.csv"), as_csv([(f"text {n}", n % 50) for n in range(200)]))
    assert len(load_text(path).classes) == 50


@pytest.mark.slow
@pytest.mark.parametrize("separator", [" ", ",", "|"])
def test_the_command_for_each_reading_runs(separator):
    path = write(Path("../a b.csv"), in_one_column(lambda m: separator.join(named(m)) or "a"))
    asked = python(TRAIN_PY, *TINY, f"data.root={path}", "run_dir=asked")
    commands = re.findall(r"^  python \S+ (.*)", asked.stderr, re.MULTILINE)
    assert asked.returncode == 2
    for number, (command, count) in enumerate(zip(commands, (3, 7), strict=True)):
        result = stoker.run(*shlex.split(command), f"run_dir={number}")
        assert len(result["data"]["classes"]) == count


@pytest.mark.slow
def test_value_columns_are_matched_by_name():
    rows = [(text, n / 100, 1000 + n) for n, text in enumerate(TEXTS)]
    write(Path("../a.csv"), as_csv(rows, ("text", "height", "mass")))
    write(Path("../b.csv"), as_csv([row[::-1] for row in rows], ("mass", "height", "text")))
    values = ("data.targets=values", "data.label_column=[height,mass]")
    stoker.run(*TINY, "data.root=../a.csv", *values, "run_dir=r")
    ways = [["input=../a.csv"], ["input=../b.csv"], ["input=../a.csv", "data.label_column=[2,1]"]]
    errors = [stoker.run("task=eval", "checkpoint=r", *way)["metrics"]["test_mae"] for way in ways]
    assert errors == pytest.approx(errors[:1] * 3) and errors[0] < 20
