"""Each data module, recipe and task takes at least one step on a GPU."""

import math
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import stoker
from stoker.runs.config.search_path import all_options

import simulated_gpu
from fixtures import doctor, failed, noise, points, predict, write
from image_fixtures import tiny_vit
from text_fixtures import as_csv, reviews, tiny_bert, tiny_chat, tiny_gpt
from vision_fixtures import tiny_task_model

ONE_STEP = ("trainer=gpu", "trainer.max_epochs=1", "trainer.limit_train_batches=2")
ONE_STEP += ("trainer.limit_val_batches=1", "trainer.limit_test_batches=1", "loader.batch_size=4")
IMAGES = ("data.image_size=16", "model=cifar_resnet", "model.width=4")
BACKBONE = ("model.name=test_resnet", "model.pretrained=false", "model.width=32")
BACKBONE += ("data.image_size=64",)


def photos_in(pets):
    return [(path, path.parent.name) for path in sorted(pets.glob("train/*/*"))]


def image_list(pets):
    return write(Path("list.csv"), as_csv(photos_in(pets), ("path", "label")))


def texts():
    return write(Path("reviews.csv"), as_csv(reviews(40)))


def hdf5():
    with pytest.importorskip("h5py").File("images.h5", "w") as file:
        file["images"] = np.stack([noise(16, 16, seed) for seed in range(20)])
        file["labels"] = np.arange(20) % 2
    return "images.h5"


def lmdb(pets):
    with pytest.importorskip("lmdb").open("store") as store, store.begin(write=True) as entries:
        for number, (path, _) in enumerate(photos_in(pets), 1):
            entries.put(b"image-%09d" % number, path.read_bytes())
            entries.put(b"label-%09d" % number, b"%d" % (number % 2))
        entries.put(b"num-samples", b"%d" % number)
    return "store"


def shard(pets):
    with tarfile.open("shard.tar", "w") as tar:
        for number, (path, label) in enumerate(photos_in(pets)):
            tar.add(path, f"{number}{path.suffix}")
            tar.add(write(Path("label"), label), f"{number}.cls")
    return "shard.tar"


# For each option of `data=`, a function from the folder `pets` to the overrides of a small run.
DATA = {
    "arrays": lambda pets: points()[0][1:-2],
    "cifar": lambda pets: (f"data.root={pets}", *IMAGES),
    "custom": lambda pets: ("data.train._target_=own_data.Planted",),
    "hdf5": lambda pets: (f"data.root={hdf5()}", *IMAGES),
    "image_folder": lambda pets: (
        *(f"data.root={pets}", "data.image_size=16"),
        *("model=huggingface", f"model.name={tiny_vit('vit')}"),
    ),
    "image_list": lambda pets: (f"data.root={image_list(pets)}", *IMAGES),
    "lmdb": lambda pets: (f"data.root={lmdb(pets)}", *IMAGES),
    "longtail": lambda pets: (f"data.root={pets}", "data.imbalance=2", *IMAGES),
    "projectiles": lambda pets: (),
    "recipe_chat": lambda pets: (f"model.name={tiny_chat('chat')}", "finetune=lora"),
    "recipe_contrastive": lambda pets: (f"data.root={pets}", "model.width=4"),
    "recipe_detection": lambda pets: BACKBONE,
    "recipe_language": lambda pets: (f"model.name={tiny_gpt('gpt')}", "data.max_length=16"),
    "recipe_segmentation": lambda pets: BACKBONE,
    "recipe_tagging": lambda pets: (f"model.name={tiny_bert('bert')}",),
    "text": lambda pets: (f"data.root={texts()}", f"model.name={tiny_bert('bert')}"),
    "text_stream": lambda pets: (f"data.root={texts()}", "model=text_scratch", "model.width=8"),
    "webdataset": lambda pets: (f"data.root={shard(pets)}", *IMAGES),
}


def test_every_option_of_data_is_listed():
    assert DATA.keys() == {path.stem for path in all_options()["data"]}


@pytest.mark.parametrize("option", DATA)
def test_each_kind_of_data_trains_and_is_scored(pets, option):
    result = stoker.run(f"data={option}", *DATA[option](pets), *ONE_STEP, "run_dir=run")
    assert result["loader"]["pin_memory"] and math.isfinite(result["monitor"]["value"])
    scoring = ("trainer=gpu", "allow_targets=[own_data.Planted]", *ONE_STEP[3:])
    assert stoker.run("task=eval", "checkpoint=run", *scoring)["metrics"]


@pytest.mark.parametrize(
    ("option", "source"),
    [
        ("recipe_contrastive", "test"),
        ("recipe_detection", "test"),
        ("recipe_segmentation", "test"),
        ("recipe_chat", None),
        ("recipe_language", None),
        ("recipe_tagging", None),
    ],
)
def test_each_recipe_predicts(pets, option, source):
    stoker.run(f"data={option}", *DATA[option](pets), *ONE_STEP, "run_dir=run")
    source = pets / source if source else write(Path("new.txt"), "the film was good\n" * 3)
    result = stoker.run("task=predict", "checkpoint=run", f"input={source}", "trainer=gpu")
    assert Path(result["predictions"]).exists()


@pytest.mark.parametrize(("task", "kind"), [("segmentation", "segformer"), ("detection", "detr")])
def test_a_hugging_face_task_model_trains(task, kind):
    model = (f"model.name={tiny_task_model(kind)}", "data.image_size=64")
    assert math.isfinite(stoker.run(f"experiment={task}", *model, *ONE_STEP)["monitor"]["value"])


def test_a_plain_data_module_and_module_train():
    write(Path("my_parts.py"), PLAIN_PARTS)
    parts = ("data=arrays", "~data", "+data._target_=my_parts.Data", "model=mlp")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        assert stoker.run(*parts, *ONE_STEP)["status"] == "finished"


PLAIN_PARTS = """
import lightning, torch

class Data(lightning.LightningDataModule):
    num_classes = 2

    def train_dataloader(self):
        rows = torch.utils.data.TensorDataset(torch.rand(16, 3), torch.arange(16) % 2)
        return torch.utils.data.DataLoader(rows, 4, pin_memory=True)

    val_dataloader = train_dataloader
"""


def test_each_task_runs(pets):
    command = (f"data.root={pets}", *IMAGES, *ONE_STEP)
    stoker.run(*command, "run_dir=run")
    assert len(predict("run", pets / "test", "trainer=gpu")) == 9
    assert not failed(doctor(*command, "loader=notebook"))
    for task in ("bench", "tune"):
        assert stoker.run(f"task={task}", "task.seconds=0.2", *command)["status"] == "finished"
    assert stoker.run("task=lr_find", *command[:-5], "trainer=gpu")["status"] == "finished"
    pytest.importorskip("onnxscript")
    assert stoker.run("task=export", "checkpoint=run", "trainer=gpu")["export"]
    tasks = {"train", "eval", "predict", "doctor", "bench", "tune", "lr_find", "export"}
    assert tasks == {path.stem for path in all_options()["task"]}


def test_an_amd_gpu_is_accepted(pets, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert stoker.run(f"data.root={pets}", *IMAGES, *ONE_STEP)["status"] == "finished"


class CountWaits(Callback):
    at_step = []  # noqa: RUF012

    def on_train_batch_start(self, *arguments):
        self.at_step.append(simulated_gpu.waits.total())


@pytest.mark.parametrize("extra", ["augment=cifar", "augment=strong", "callbacks=ema"])
def test_a_training_step_never_waits_for_the_gpu(pets, extra, only_simulated):
    CountWaits.at_step.clear()
    counting = f"+callbacks.count._target_={__name__}.CountWaits"
    command = (f"data.root={pets}", *IMAGES, "trainer=gpu", "trainer.max_epochs=1")
    stoker.run(*command, "loader.batch_size=4", extra, counting)
    assert CountWaits.at_step[7] == CountWaits.at_step[2]
