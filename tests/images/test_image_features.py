"""`data.feature_columns` of a list of images."""

from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError

from fixtures import datamodule, exported, noise, predict, script_answers, write
from image_fixtures import TINY_RUN, write_dataset, write_image

COMMAND = ("data=image_list", *TINY_RUN, "data.feature_columns=[age,sex]")


def write_visits(count=96):
    """The images are noise. The label needs both columns."""
    rng, lines = np.random.default_rng(0), ["sex,path,age,diagnosis"]
    for number in range(count):
        write_image(Path(f"d/{number}.png"), noise(16, 16, number))
        age, sex = rng.choice([20, 25, 70, 75]), "fm"[number % 2]
        lines.append(f"{sex},{number}.png,{age},{'ill' if (age > 50) == (sex == 'f') else 'well'}")
    return write(Path("d/train.csv"), "\n".join(lines)), [line.split(",") for line in lines[1:]]


def test_each_image_keeps_its_features_through_a_split():
    path, rows = write_visits(20)
    data, ages = datamodule(path, *COMMAND), np.array([float(row[2]) for row in rows])
    [batch] = data.dataloader("val")
    for row, features in zip(batch["index"], batch["features"], strict=True):
        sex, _, age, _ = rows[int(Path(data.splits["val"].name(row)).stem)]
        expected = [(float(age) - ages.mean()) / ages.std(), 0, int(sex == "f"), int(sex == "m"), 0]
        assert features.tolist() == pytest.approx(expected, abs=1e-6)
    write(path, path.read_text("utf-8").replace(",75,", ",76,"))
    assert datamodule(path, *COMMAND).summary.version != data.summary.version


def test_mixup_mixes_the_features_as_it_does_the_images():
    data = datamodule(write_visits(20)[0], *COMMAND, "augment.mixup=1")
    batch = next(iter(data.dataloader("train")))
    mixed, own = data.prepare_batch(batch, train=True), batch["features"]
    torch.testing.assert_close(mixed["features"][1], own[1].lerp(own[0], mixed["other_share"][1]))


def test_data_that_lacks_the_columns_is_refused():
    with pytest.raises(UserError, match="does not give the columns age"):
        datamodule(write_dataset(Path("pets")), "data=image_folder", "data.feature_columns=[age]")
    with pytest.raises(UserError, match=r"data\.feature_columns=weight is not a column"):
        datamodule(write_visits(8)[0], "data=image_list", "data.feature_columns=[weight]")


@pytest.mark.slow
def test_a_network_learns_from_features_and_its_checkpoint_suffices(capsys):
    quick = ("optim=adamw", "optim.lr=0.003", "trainer.max_epochs=12", "tta=flip")
    result = stoker.run(*COMMAND, f"data.root={write_visits()[0]}", *quick, "run_dir=run")
    assert result["metrics"]["val_accuracy"] == 1
    rows = ["0.png,70,f", "0.png,70,m", "0.png,,x"]
    found = predict("run", write(Path("d/new.csv"), "\n".join(["input,age,sex", *rows])))
    assert [row["label"] for row in found[:2]] == ["ill", "well"]
    assert "has 'x', which the training data does not have" in " ".join(
        capsys.readouterr().err.split()
    )
    answer = stoker.load("run")({"input": "d/0.png", "age": 70, "sex": "m"})
    assert answer.scores == pytest.approx([float(found[1]["score"])], abs=1e-5)
    exported("run")
    scores = [each["score"] for each in script_answers("d/new.csv")]
    assert scores == pytest.approx([float(row["score"]) for row in found], abs=0.01)
    with pytest.raises(UserError, match="does not give the columns age, sex"):
        predict("run", "d/0.png")
