"""The guides whose steps build on each other, followed from top to bottom."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from fixtures import PROJECT, TRAIN_PY, python, table, write
from image_fixtures import COLOURS, tiny_vit, write_dataset, write_image

IMAGES, CUSTOM, PREDICT_PAGE = (
    (PROJECT / f"docs/guides/{name}.md").read_text("utf-8")
    for name in ("images", "custom", "predict")
)
PREDICT, _, COMPETITION = PREDICT_PAGE.partition("## Enter a Kaggle competition")


def blocks_in(text):
    """Return the language and the contents of each code block. Commands have no language."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_in(text):
    return [shlex.split(line) for line in re.findall(r"^python (.*)", text, re.MULTILINE)]


def output_of(words):
    ran = python(*(TRAIN_PY if word == "train.py" else word for word in words))
    assert ran.returncode == 0, f"{words}\n{ran.stdout}{ran.stderr}"
    return ran.stdout


@pytest.mark.slow
def test_the_guide_to_your_own_data_and_model_works():
    for language, block in blocks_in(CUSTOM):
        if language in ("python", "yaml"):
            write(Path(re.search(r"^# (\S+\.\w+)$", block, re.MULTILINE)[1]), block)
        for words in commands_in(block):
            output_of(words)

    results = {p.parent.name: json.loads(p.read_bytes()) for p in Path().glob("runs/*/result.json")}
    built_in, focal = results["points"]["metrics"], results["focal"]["metrics"]
    assert built_in["val_accuracy"] > 0.9
    # The focal loss is far below the cross-entropy once most samples are classified correctly.
    assert focal["train_loss"] < 0.5 * built_in["train_loss"]
    assert results["focal"]["monitor"]["value"] == focal["val_mcc"]
    for name in ("linear", "both"):
        assert results[name]["monitor"]["metric"] == "val/acc"
        assert results[name]["monitor"]["value"] > 0.9
    assert {row["label"] for row in table("runs/predicted/predictions.csv")} == {"left", "right"}


@pytest.mark.slow
def test_the_guides_lead_from_photos_to_an_exported_model():
    photos = write_dataset(Path("photos"), [("train", 8), ("val", 2)])
    for name in ("a.jpg", "b.jpg", "new_photos/1.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(photos / "train/cat/0.jpg", name)
    small = ["model.pretrained=false", "data.image_size=32", "loader.batch_size=8"]
    for words in commands_in(IMAGES + PREDICT):
        printed = output_of([*words, *small * ("data.root=photos" in words)])
    [predicted], exported = table("runs/predicted/predictions.csv"), json.loads(printed)
    assert exported["label"] == predicted["label"]
    assert exported["score"] == pytest.approx(float(predicted["score"]), abs=0.02)

    names = {}
    exec(dict(blocks_in(PREDICT))["python"], names)
    assert names["labels"] == [predicted["label"]] * 2


@pytest.mark.slow
def test_the_competition_guide_works():
    rng, colours = np.random.default_rng(0), list(COLOURS.values())
    for name, count in (("train", 90), ("test", 12)):
        for n in range(count):
            pixels = rng.normal(colours[n % 3], 20, (20, 24, 3)).clip(0, 255).astype(np.uint8)
            write_image(Path(f"contest/{name}_images/{name[1]}{n:03x}.png"), pixels)
    rows = "".join(f"r{n:03x},p{n // 2},{n % 3}\n" for n in range(90))
    write(Path("contest/train.csv"), f"id_code,patient_id,diagnosis\n{rows}")
    ids = [f"e{n:03x}" for n in reversed(range(12))]
    write(Path("contest/sample_submission.csv"), "id_code,diagnosis\n" + ",0\n".join([*ids, ""]))

    for words in commands_in(COMPETITION.replace("facebook/dinov2-small", tiny_vit("vit"))):
        output_of([*words, *["data.image_size=16", "optim.lr=0.05"] * ("-m" in words)])
    folds = {}
    for row in table("runs/contest/out_of_fold.csv"):
        folds.setdefault(int(Path(row["input"]).stem[1:], 16) // 2, []).append(row["fold"])
    assert len(folds) == 45 and all(first == second for first, second in folds.values())
    assert all(float(row["val_kappa"]) > 0.8 for row in table("runs/contest/sweep.csv"))
    expected = [{"id_code": key, "diagnosis": str(int(key[1:], 16) % 3)} for key in ids]
    assert table("runs/submission/submission.csv") == expected
