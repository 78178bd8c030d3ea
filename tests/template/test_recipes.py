"""The tutorial and the recipes, followed from top to bottom."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from copy_fixtures import copy_project
from fixtures import PROJECT, TRAIN_PY, python, table, write
from image_fixtures import COLOURS, tiny_vit, write_dataset, write_image

TUTORIAL, _, COMPETITION = (PROJECT / "docs/tutorial.md").read_text("utf-8").partition("## A comp")
PAGE = (PROJECT / "docs/custom.md").read_text("utf-8").partition("\n## Recipes\n")[2]
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def add_file(project, block):
    """The block's first line names its file."""
    first, _, text = block.partition("\n")
    write(project / first.split()[1], text)


@pytest.mark.slow
def test_the_recipes_work(tmp_path, monkeypatch):
    monkeypatch.chdir(copy := copy_project(tmp_path / "copy"))
    write_dataset(copy / "photos")
    for language, block in BLOCKS:
        if language:
            add_file(copy, block)
            continue
        for command in block.splitlines():
            words = shlex.split(command.replace("data=cifar", "data=cifar data.root=photos"))
            ran = python(*words[1:], PYTHONPATH=str(copy / "src"))
            assert ran.returncode == 0, command + ran.stdout + ran.stderr

    paths = sorted(Path("runs").glob("2*/result.json"))
    focal, mcc, linear, predicted, built_in = (json.loads(p.read_bytes()) for p in paths)
    # On a network that has hardly learnt, the focal loss is well below the cross-entropy.
    assert focal["metrics"]["train_loss"] < 0.9 * mcc["metrics"]["train_loss"]
    assert mcc["monitor"]["value"] == mcc["metrics"]["val_mcc"]
    assert linear["monitor"] | {"value": 0} == {"metric": "val/acc", "mode": "max", "value": 0}
    assert {row["label"] for row in table(predicted["predictions"])} == {"left", "right"}
    assert built_in["metrics"]["val_accuracy"] > 0.8


@pytest.mark.slow
def test_the_tutorial_leads_from_photos_to_an_exported_model():
    photos = write_dataset(Path("photos"), [("train", 8), ("val", 2)])
    for name in ("a.jpg", "new_photos/1.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(photos / "train/cat/0.jpg", name)
    for command in re.findall(r"^python (.*)", TUTORIAL, re.MULTILINE):
        words = [TRAIN_PY if word == "train.py" else word for word in command.split()]
        small = ["model.pretrained=false", "data.image_size=32", "loader.batch_size=8"]
        ran = python(*words, *small * ("data.root=photos" in words))
        assert ran.returncode == 0, command + ran.stdout + ran.stderr
    [predicted], exported = table("runs/predicted/predictions.csv"), json.loads(ran.stdout)
    assert exported["label"] == predicted["label"]
    assert exported["score"] == pytest.approx(float(predicted["score"]), abs=0.02)


@pytest.mark.slow
def test_the_competition_recipe_works():
    rng, colours = np.random.default_rng(0), list(COLOURS.values())
    for name, count in (("train", 90), ("test", 12)):
        for n in range(count):
            pixels = rng.normal(colours[n % 3], 20, (20, 24, 3)).clip(0, 255).astype(np.uint8)
            write_image(Path(f"contest/{name}_images/{name[1]}{n:03x}.png"), pixels)
    rows = "".join(f"r{n:03x},p{n // 2},{n % 3}\n" for n in range(90))
    write(Path("contest/train.csv"), f"id_code,patient_id,diagnosis\n{rows}")
    ids = [f"e{n:03x}" for n in reversed(range(12))]
    write(Path("contest/sample_submission.csv"), "id_code,diagnosis\n" + ",0\n".join([*ids, ""]))

    for command in re.findall(r"^python train\.py (.*)", COMPETITION, re.MULTILINE):
        words = shlex.split(command.replace("facebook/dinov2-small", tiny_vit("vit")))
        ran = python(TRAIN_PY, *words, *["data.image_size=16", "optim.lr=0.05"] * ("-m" in words))
        assert ran.returncode == 0, command + ran.stdout + ran.stderr
    folds = {}
    for row in table("runs/contest/out_of_fold.csv"):
        folds.setdefault(int(Path(row["input"]).stem[1:], 16) // 2, []).append(row["fold"])
    assert len(folds) == 45 and all(first == second for first, second in folds.values())
    assert all(float(row["val_kappa"]) > 0.8 for row in table("runs/contest/sweep.csv"))
    expected = [{"id_code": key, "diagnosis": str(int(key[1:], 16) % 3)} for key in ids]
    assert table("runs/submission/submission.csv") == expected
