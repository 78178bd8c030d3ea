"""`docs/recipes.md`, followed from top to bottom in a copy of the project."""

import json
import re
import shlex
from pathlib import Path

import pytest

from copy_fixtures import copy_project
from fixtures import PROJECT, python, table, write
from image_fixtures import write_dataset

PAGE = (PROJECT / "docs/recipes.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def patched(source, hunks):
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(x[1:] for x in lines if x[0] != mark) for mark in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    return source


def edit(project, language, block):
    """The block's first line names its file."""
    first, _, text = block.partition("\n")
    path = project / first.split()[1]
    write(path, patched(path.read_text("utf-8"), text) if language == "diff" else text)


def test_every_change_still_fits_the_projects_files(tmp_path):
    copy = copy_project(tmp_path / "copy")
    for language, block in BLOCKS:
        if language:
            edit(copy, language, block)
    assert "self.kappa.update" in (copy / "src/stoker_project/module.py").read_text("utf-8")


@pytest.mark.slow
def test_the_recipes_work(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := copy_project(tmp_path / "copy"))
    write_dataset(copy / "photos")
    for language, block in BLOCKS:
        if language:
            edit(copy, language, block)
            continue
        for command in block.splitlines():
            words = shlex.split(command.replace("data=cifar", "data=cifar data.root=photos"))
            ran = python(*words[1:], PYTHONPATH=str(copy / "src"))
            assert ran.returncode == 0, command + ran.stdout + ran.stderr

    paths = sorted(Path("runs").glob("2*/result.json"))
    focal, kappa, linear, predicted, built_in = (json.loads(p.read_bytes()) for p in paths)
    # On a network that has hardly learnt, the focal loss is well below the cross-entropy.
    assert focal["metrics"]["train_loss"] < 0.9 * focal["metrics"]["val_loss"]
    assert kappa["monitor"]["value"] == kappa["metrics"]["val_kappa"]
    assert linear["monitor"] | {"value": 0} == {"metric": "val/acc", "mode": "max", "value": 0}
    assert {row["label"] for row in table(predicted["predictions"])} == {"left", "right"}
    assert built_in["metrics"]["val_accuracy"] > 0.8
