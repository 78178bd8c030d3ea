"""Quick tests of the project's data modules, networks and training, on generated data."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker

COLORS = {"blue": (0, 0, 180), "red": (180, 0, 0)}
# A small network that needs no download.
IMAGES = ["data=image_folder", "data.root=photos", "data.image_size=16", "augment=cifar"]
IMAGES += ["model=cifar_resnet", "model.width=4", "loader=single", "loader.batch_size=8"]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_PROJECT", str(Path(__file__).parents[1]))
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos(in_a_temporary_folder):
    """Write 20 noisy images of each color, in one folder for each class."""
    rng = np.random.default_rng(0)
    for name, color in COLORS.items():
        Path("photos", name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(0, 60, (20, 24, 3)) + color
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{number}.png")


def test_a_batch_has_images_and_their_labels(photos):
    data = stoker.datamodule(*IMAGES)
    batch = next(iter(data.train_dataloader()))
    data.close()
    assert data.classes == ["blue", "red"]
    assert batch["image"].shape == (8, 3, 16, 16)
    is_red = batch["image"][:, 0, 8, 8] > batch["image"][:, 2, 8, 8]
    assert is_red.tolist() == (batch["label"] == 1).tolist()


def test_a_classifier_learns_and_its_checkpoint_predicts(photos):
    result = stoker.run(*IMAGES, "trainer.max_epochs=4", "optim.lr=0.05", "data.val_share=0.3")
    labels, _ = stoker.load(result["run_dir"])(["photos/red/0.png", "photos/blue/0.png"])
    assert list(labels) == ["red", "blue"]


def test_the_regression_example_trains():
    result = stoker.run("experiment=regression", "loader=single", "trainer.max_steps=4")
    assert result["status"] == "finished"
    assert np.isfinite(result["metrics"]["test_mae"])
