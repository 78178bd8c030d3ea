"""`task=export`, for arrays, Datasets and modules of one's own."""

import json
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker import UserError
from stoker.runs.export.formats import compare

from fixtures import PLANTED, exported, points, script_answers, write


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classes", "tags", "values"])
def test_the_script_predicts_each_kind_of_target(kind):
    stoker.run(*points(kind=kind)[0], "trainer.max_epochs=2", "run_dir=r")
    assert exported("r")["samples"] > 10
    answers, predictor, rows = script_answers("new.npy"), stoker.load("r"), np.load("new.npy")
    if kind == "values":
        found = [[*answer["values"].values()] for answer in answers]
        np.testing.assert_allclose(found, predictor.outputs(rows), 1e-4, 1e-6)
    else:
        found = [answer["label"] if kind == "classes" else [*answer["tags"]] for answer in answers]
        assert found == predictor(rows).labels
    assert str(Path(stoker.__file__).parent).encode() not in Path("out/model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("command", [PLANTED, ("experiment=regression", "data.train.count=99")])
def test_a_datasets_model_is_exported_from_its_tensors(command):
    stoker.run(*command, "model.width=8", "trainer.max_epochs=1", "loader=single", "run_dir=r")
    assert exported("r", "allow_targets=[own_data.Planted]")["largest_difference"] < 1e-4


def test_safetensors_hold_the_network_and_no_more():
    from safetensors.torch import load_file

    stoker.run(*points(kind="values")[0], "trainer.max_epochs=1", "run_dir=r")
    assert exported("r", "task.format=safetensors")["files"] == [
        "model.json",
        "model.safetensors",
        "preprocess.py",
    ]
    assert load_file("out/model.safetensors").keys() == stoker.load("r").network.state_dict().keys()
    assert json.loads(Path("out/model.json").read_bytes())["value_std"][0] > 500


def test_an_export_that_would_predict_otherwise_fails_and_leaves_no_file(monkeypatch):
    source = """
from stoker_project.module import Classifier

class Mirrored(Classifier):
    def on_after_batch_transfer(self, batch, index):
        return {**batch, "input": batch["input"].flip(1)}
"""
    write(Path("my_module.py"), source)
    monkeypatch.syspath_prepend(".")
    own = ("module._target_=my_module.Mirrored", "trainer.max_epochs=3", "run_dir=r")
    stoker.run(*points()[0], *own)
    with pytest.raises(UserError, match="disagrees with task=predict"):
        exported("r", "task.format=safetensors", "allow_targets=[my_module.Mirrored]")
    assert not list(Path("out").glob("model*")) and not list(Path("out").glob(".draft*"))


def test_only_a_near_tie_may_come_out_the_other_way():
    classes, tags = {"targets": "classes"}, {"targets": "tags", "thresholds": [0.5, 0.5]}
    near, far = np.array([[0.51, 0.49]]), np.array([[0.6, 0.4]])
    for description in (classes, tags):
        assert compare(near, near[:, ::-1], description)["near_ties_changed"] == 1
        with pytest.raises(UserError, match="on 1 of 1 samples"):
            compare(far, far[:, ::-1], description)
