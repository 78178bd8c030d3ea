"""`data.image_size` may be a height and a width, from training to the exported script."""

import json
from pathlib import Path

import pytest

import stoker

from fixtures import exported, predict, script_answers
from image_fixtures import TINY_RUN, tiny_vit

SIZE = "data.image_size=[16,32]"


@pytest.mark.parametrize(
    "augment",
    ["imagenet", "cifar", "none", "on_device", "torchvision", "albumentations", "simclr", "rotate"],
)
def test_every_augmentation_gives_rectangles(load, pets, augment):
    data = load(pets, f"augment={augment}", SIZE)
    for split in ("train", "val"):
        batch = data.prepare_batch(next(iter(data.dataloader(split))), train=split == "train")
        assert batch["image"].shape[1:] == (3, 16, 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        (),
        ("model=timm", "model.name=test_vit", "model.pretrained=false", "trainer.precision=32"),
        ("model=huggingface", "model.name=vit"),
    ],
)
def test_a_run_on_rectangles_predicts_and_exports(pets, model):
    tiny_vit("vit")
    small = [key for key in TINY_RUN if not (model and key.startswith("model"))]
    stoker.run("data=image_folder", f"data.root={pets}", *small, *model, SIZE, "run_dir=run")
    photo = next(Path(pets).rglob("*.*"))
    score = float(predict("run", photo)[0]["score"])
    assert stoker.load("run").outputs([photo]).max() == pytest.approx(score, abs=1e-5)
    if "model=huggingface" in model:
        assert exported("run", "task.format=safetensors")["largest_difference"] < 0.01
        return
    assert exported("run")["largest_difference"] < 0.01
    assert script_answers(photo)[0]["score"] == pytest.approx(score, abs=0.02)
    [description] = Path().rglob("model.json")
    assert json.loads(description.read_bytes())["images"]["size"] == [16, 32]
