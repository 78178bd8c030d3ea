"""Predictions in the shape of a sample submission."""

from pathlib import Path

import numpy as np
import pytest

from stoker import UserError
from stoker.readers.splits import InputRow
from stoker.reports.predictions import Predictions
from stoker.reports.submission import Submission
from stoker.samples.info import ModelSpec

from fixtures import write

FILES = [InputRow(str(Path(f"test/{name}.jpg").absolute()), at) for at, name in enumerate("ab")]
SCORES = np.float32([[0.25, 0.75], [0.875, 0.125]])
CLASSES = ModelSpec(["cat", "dog"], {}, {})
NAMED = ModelSpec(["cat", "dog"], {"label_numbers": {"": -1, "7": 0, "8": 1}}, {})
TAGS = ModelSpec(["x", "y"], {}, {"target_kind": "tags"})
VALUES = ModelSpec([], {"label_columns": ["age", "mass"]}, {"num_outputs": 2})


def submitted(sample, trained, inputs=FILES, wants_scores=False):
    answers = Predictions(trained.kind, trained.names, SCORES, np.float32([0.2, 0.7]))
    Submission(write(Path("like.csv"), sample), None).write(
        Path("out.csv"), inputs, trained, answers, wants_scores
    )
    return Path("out.csv").read_bytes().decode()


@pytest.mark.parametrize(
    ("sample", "trained", "expected"),
    [
        ("id,label\nb,cat\na,cat\n", CLASSES, "id,label\nb,cat\na,dog\n"),
        ("\ufeffid;y\r\nb.jpg;0\r\n\r\na.jpg;0", NAMED, "id;y\nb.jpg;7\na.jpg;8\n"),
        ("id,y\ntest/a.jpg,0.5\nb,0.5\n", CLASSES, "id,y\ntest/a.jpg,0.75\nb,0.125\n"),
        ("id,dog,cat\na,0,0\nb,0,0\n", CLASSES, "id,dog,cat\na,0.75,0.25\nb,0.125,0.875\n"),
        ("id,tags\na,x\nb,x\n", TAGS, "id,tags\na,x y\nb,x\n"),
        ("id,y,x\na,0,0\nb,0,0\n", TAGS, "id,y,x\na,0.75,0.25\nb,0.125,0.875\n"),
        ("id,mass,age\na,0,0\nb,0,0\n", VALUES, "id,mass,age\na,0.75,0.25\nb,0.125,0.875\n"),
    ],
)
def test_the_samples_rows_and_columns_are_filled(sample, trained, expected):
    assert submitted(sample, trained) == expected


def test_rows_of_a_table_are_found_by_id_and_else_taken_in_order():
    rows = [InputRow("some text", at, {"line": at + 2, "id": key}) for at, key in enumerate("98")]
    assert submitted("id,y\n8,0\n9,0\n", CLASSES, rows, True) == "id,y\n8,0.125\n9,0.75\n"
    bare = [row._replace(keys={"line": 1}) for row in rows]
    assert submitted("id,y\n8,0\n9,0\n", CLASSES, bare) == "id,y\n8,dog\n9,cat\n"


@pytest.mark.parametrize(
    ("sample", "trained", "inputs", "message"),
    [
        ("id,y\na,0\nc,0\n", CLASSES, FILES, "lacks 1 of the ids .*: c"),
        ("id,cat,cow\na,0,0\n", CLASSES, FILES, "has the columns cat, cow"),
        ("id,p,q\na,0,0\n", VALUES, FILES, "has the columns p, q"),
        ("id,y\na,0\n", CLASSES, [FILES[0]._replace(row=None, skipped="empty")], "no prediction"),
        ("id,y\na,0\n", CLASSES, [FILES[0], InputRow(f"{FILES[0].name[:-3]}png", 1)], "could be"),
        ("y,id\na,1\na,2\n", CLASSES, FILES, "must hold the ids"),
        ("id\na\n", CLASSES, FILES, "needs a header"),
    ],
)
def test_what_cannot_be_matched_is_refused(sample, trained, inputs, message):
    with pytest.raises(UserError, match=message):
        submitted(sample, trained, inputs)
    assert not Path("out.csv").exists()
