"""What the tasks do with images."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

import stoker
from stoker import UserError
from stoker_project.data.images import ImageDataModule

from fixtures import (
    CPU,
    TRAIN_PY,
    checkpoint,
    config_of,
    doctor,
    failed,
    logged,
    needs_gloo,
    python,
    same_weights,
    stop,
    stopping_at,
    table,
)
from image_fixtures import TINY_RUN, write_dataset, write_tree


@pytest.mark.plots
@pytest.mark.slow
def test_healthy_images_pass_and_are_pictured(pets):
    result = doctor("data=image_folder", f"data.root={pets}", *TINY_RUN, "run_dir=run")
    assert (result["status"], failed(result)) == ("finished", {})
    assert {"worker", "learning", "overlap", "last batch"} <= result["checks"].keys()
    assert "images-" in result["checks"]["cache"]["text"]
    assert Image.open("run/batches.png").width > 500


@pytest.mark.slow
def test_a_copied_and_then_a_broken_image_are_named(tmp_path):
    root = write_dataset(tmp_path / "pets")
    command = (
        "data=image_folder",
        f"data.root={root}",
        "data.val_share=0",
        *TINY_RUN,
        "loader=notebook",
    )
    shutil.copy(root / "train/cat/3.png", root / "test/cat/copy.png")
    assert "copy.png = " in failed(doctor(*command))["overlap"]
    (root / "test/dog/1.png").write_bytes(b"")
    for cache in ("auto", "none"):
        assert (
            "1.png: the file is empty"
            in failed(doctor(*command, f"data.cache={cache}"))["readable"]
        )
    assert python(TRAIN_PY, "task=doctor", *command).returncode == 2


@pytest.mark.slow
def test_bench_times_each_stage_of_uncached_images(pets):
    result = stoker.run(
        "task=bench", "task.seconds=0.5", f"data.root={pets}", "data.cache=none", *TINY_RUN
    )
    assert all(
        result["bench"]["stage_s"][name] > 0 for name in ("read", "decode", "augment", "transfer")
    )


@pytest.mark.slow
def test_the_trace_names_the_loaders_stages(pets):
    stoker.run(
        f"data.root={pets}",
        *TINY_RUN,
        "loader.batch_size=2",
        "trainer.profiler=pytorch",
        "trainer.max_epochs=1",
        "run_dir=run",
    )
    events = [
        e
        for path in Path("run").glob("*.pt.trace.json")
        for e in json.loads(path.read_bytes())["traceEvents"]
    ]
    assert {"loader/read", "loader/augment", "loader/transfer"} <= {
        event.get("name") for event in events
    }


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_spawned_workers_stay_light_in_a_chinese_folder_on_a_cp1252_console(tmp_path):
    root = write_dataset(tmp_path / "数据 [1] (a=b)")
    listing = "+augment.train={_target_: planted.ListModules, size: 16}"
    ran = python(
        *(TRAIN_PY, "data=cifar", "loader=windows_safe", f"data.root={root}", "run_dir=运行 [1]"),
        *("loader.engine=processes", "~augment.train", listing, "trainer.max_epochs=1", *TINY_RUN),
        PYTHONIOENCODING="cp1252",
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    log = Path("运行 [1]/run.log").read_text(encoding="utf-8")
    assert "by spawn" in ran.stdout and "by spawn, persistent" in log and root.name in log
    assert Path("运行 [1]/checkpoints/best.ckpt").exists()
    workers = [set(path.read_text("utf-8").split()) for path in Path().glob("modules-*")]
    assert 1 <= len(workers) <= 3
    heavy = {"lightning", "hydra", "omegaconf", "transformers", "torchvision", "albumentations"}
    assert all("torch" in modules and not modules & heavy for modules in workers)


@pytest.mark.slow
def test_a_new_network_takes_one_python_file_and_one_target(pets, monkeypatch):
    Path("my_networks.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(3 * 32 * 32, num_classes)\n"
        "    def forward(self, images):\n"
        "        return super().forward(images.view(len(images), -1))\n",
        encoding="utf-8",
    )
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text("_target_: my_networks.Net", encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    result = stoker.run(f"data.root={pets}", "model=mine")
    assert result["metrics"]["test_accuracy"] == 1


def test_data_chooses_the_model_and_the_model_its_optimiser_unless_told():
    def chosen(*overrides):
        cfg = config_of(*overrides)
        return cfg.model.name, cfg.optim._target_.split(".")[-1], cfg.augment.color_jitter

    assert chosen() == ("resnet9", "sgd", 0)
    assert chosen("data=image_folder") == ("resnet18.a1_in1k", "adamw", 0.4)
    assert chosen("model=timm") == ("resnet18.a1_in1k", "adamw", 0)
    assert chosen("data=image_list", "model=cifar_resnet", "augment=none") == ("resnet9", "sgd", 0)
    assert chosen("optim=adamw") == ("resnet9", "adamw", 0)


@needs_gloo
@pytest.mark.slow
def test_two_ranks_resume_exactly_and_any_number_scores_alike(pets):
    # Validation is three images: one batch of two ranks. The second has the smaller share.
    command = (f"data.root={pets}", *TINY_RUN, "model.dropout=0.3", "sampler=weighted", CPU)
    command += ("loader.batch_size=4", "trainer.max_epochs=2", "trainer.devices=2")
    whole = stoker.run(*command, "run_dir=whole")
    assert (whole["devices"], sum(whole["per_class"]["drawn"].values())) == (2, 2 * 33)
    with pytest.raises(SystemExit, match="143"):
        stoker.run(*command, "run_dir=cut", stopping_at(7, number=15, rank=1))
    with pytest.raises(UserError, match="number of devices changed from 2 to 1"):
        stoker.run("resume=cut", "trainer.devices=1")
    assert stoker.run("resume=cut")["per_class"] == whole["per_class"]
    assert same_weights("whole", "cut")

    for devices in (1, 3):
        scored = stoker.run(
            "task=eval",
            "checkpoint=whole",
            CPU,
            f"trainer.devices={devices}",
            f"run_dir=e{devices}",
        )
        assert scored["metrics"] == pytest.approx(
            {k: v for k, v in whole["metrics"].items() if k.startswith("test")}
        )
        assert [row["test_count"] for row in table(f"e{devices}/classes.csv")] == ["3"] * 3


def train(root, *overrides):
    base = ("data=image_folder", f"data.root={root}", "trainer.max_epochs=2", "run_dir=run")
    return stoker.run(*base, *TINY_RUN, *overrides)


@pytest.mark.plots
def test_a_run_learns_and_fills_its_folder(pets):
    before = {path: path.stat().st_mtime_ns for path in pets.rglob("*")}
    result = train(pets, "trainer.max_epochs=8", "monitor.metric=val_loss", "monitor.mode=min")
    assert result == json.loads(Path("run/result.json").read_bytes())
    assert (result["status"], result["format_version"]) == ("finished", 1)
    assert result["data"].items() >= {"name": "pets", "is_sample": False, "skipped": 0}.items()
    assert result["data"]["counts"] == {"train": 33, "val": 3, "test": 9}
    assert result["metrics"]["test_accuracy"] == 1
    assert result["loader"]["engine"] == "threads"
    speed = result["speed"]
    assert speed["samples_per_s"] * speed["training_s"] == pytest.approx(8 * 33)
    assert (
        0 < speed["first_batch_s"] < speed["wait_share"] * speed["training_s"] < speed["training_s"]
    )

    assert len(logged("train_loss")) == len(logged("val_accuracy")) == 8
    assert Image.open("run/curves.png").width > 500
    assert "33 train / 3 val / 9 test" in Path("run/run.log").read_text(encoding="utf-8")
    assert yaml.safe_load(Path("run/config.yaml").read_bytes())["augment"]["val"]["size"] == 16
    stored = checkpoint("best")["run"]
    assert (stored["format_version"], stored["classes"]) == (5, ["bird", "cat", "dog"])
    assert (stored["preprocessing"]["store_size"], stored["config"]["model"]["width"]) == (18, 4)
    assert {path: path.stat().st_mtime_ns for path in pets.rglob("*")} == before


def test_the_best_checkpoint_is_the_one_tested_and_last_is_the_latest(pets):
    # With the test split as validation too, the scores agree only for the same weights.
    worst_is_best = ("monitor.metric=val_loss", "monitor.mode=max")
    splits = (f"data.val={pets / 'test'}", f"data.test={pets / 'test'}")
    result = train(pets, *splits, "trainer.max_epochs=6", *worst_is_best)
    losses = logged("val_loss")
    assert result["best_epoch"] == losses.index(max(losses)) + 1 < 6
    assert result["metrics"]["val_loss"] == pytest.approx(max(losses))
    assert logged("test_loss") == [pytest.approx(max(losses))]
    assert (checkpoint("best")["epoch"] + 1, checkpoint("last")["epoch"]) == (
        result["best_epoch"],
        5,
    )


@pytest.mark.slow
def test_under_a_trainer_each_epoch_is_the_plans_own(load, pets, monkeypatch):
    seen, prepare = [], ImageDataModule.prepare_batch

    def spy(self, batch, train):
        seen.extend([(batch["index"].tolist(), batch.seed)] * train)
        return prepare(self, batch, train)

    monkeypatch.setattr(ImageDataModule, "prepare_batch", spy)
    train(
        pets,
        "+trainer.val_check_interval=2",
        "+trainer.num_sanity_val_steps=1",
        "loader.engine=processes",
    )
    loader = load(pets).train_dataloader()
    assert seen == [(batch["index"].tolist(), batch.seed) for batch in [*loader, *loader]]


@pytest.mark.parametrize("batch_size", [32, 500])
@pytest.mark.slow
def test_a_last_batch_of_one_and_a_dataset_smaller_than_a_batch_both_train(pets, batch_size):
    # At 8 pixels the last batch norm sees one value a sample.
    result = train(pets, f"loader.batch_size={batch_size}", "data.image_size=8")
    assert result["speed"]["samples_per_s"] * result["speed"]["training_s"] == pytest.approx(66)


@pytest.mark.slow
def test_an_unlabelled_test_split_gets_no_score(tmp_path, capsys):
    root = write_tree(write_dataset(tmp_path / "pets", [("train", 3)]), "test/1.png")
    assert "test_accuracy" not in train(root)["metrics"]
    assert "The test split has no labels" in capsys.readouterr().out


def test_a_run_never_overwrites_another_or_writes_into_the_data(pets):
    train(pets)
    with pytest.raises(UserError, match="already holds a run"):
        train(pets)
    assert json.loads(Path("run/result.json").read_bytes())["status"] == "finished"
    with pytest.raises(UserError, match=r"inside the data folder.*run_dir"):
        train(pets, f"run_dir={pets / 'run'}")
    assert not (pets / "run").exists()


IMAGES = ("data=image_folder", *TINY_RUN, "loader.batch_size=12", "model.dropout=0.3")


@pytest.mark.slow
def test_the_stop_names_its_command_and_a_moved_run_resumes_from_elsewhere(
    monkeypatch, tmp_path, capsys
):
    write_dataset(Path("pets"))
    stop("data.root=pets", *IMAGES, "trainer.max_epochs=2", "run_dir=my run", stopping_at(4))
    assert f"resume={Path('my run').resolve()}" in capsys.readouterr().out
    shutil.move("my run", tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    result = stoker.run("resume=moved")
    assert result["speed"]["samples_per_s"] * result["speed"]["training_s"] == pytest.approx(21)


@pytest.mark.slow
def test_an_edited_file_is_pointed_out(capsys):
    root = write_dataset(Path("pets"))
    stop(f"data.root={root}", *IMAGES, "trainer.max_epochs=1", "run_dir=r", stopping_at(1))
    shutil.copy(root / "train/cat/1.png", root / "train/cat/3.png")
    stoker.run("resume=r")
    assert "The training data has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_with_only_the_first_keys_of_format_1_resumes_and_predicts(pets):
    stoker.run(f"data.root={pets}", *IMAGES, "trainer.max_epochs=1", "run_dir=r")
    config = yaml.safe_load(Path("r/config.yaml").read_bytes())
    later = {
        "resume",
        "save_minutes",
        "checkpoint",
        "input",
        "allow_targets",
        "run_id",
        "overrides",
    }
    config = {key: config[key] for key in config.keys() - later} | {
        "task": {"_target_": config["task"]["_target_"]}
    }
    Path("r/config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    for path in Path("r/checkpoints").iterdir():
        old = torch.load(path)
        del old["drawn"], old["class_scores"], old["samples"], old["run"]["preprocessing"]["kind"]
        old["run"] = {key: old["run"][key] for key in ("classes", "preprocessing")}
        old["run"] |= {"format_version": 1, "config": config}
        old["callbacks"] = {
            "BestCheckpoint": {"monitor": "val_accuracy", "best_model_score": torch.tensor(1.0)}
        }
        torch.save(old, path)
    assert stoker.run("resume=r")["best_epoch"] == 1
    stoker.run("resume=r", "trainer.max_epochs=2")
    assert torch.load("r/checkpoints/last.ckpt")["global_step"] == 6
    assert len(stoker.load("r")(pets / "test/cat/1.png").labels) == 1


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
@pytest.mark.slow
def test_a_true_precision_trains_on_images_and_resumes_exactly(pets, precision):
    command = (f"data.root={pets}", *IMAGES, f"trainer.precision={precision}", CPU)
    stoker.run(*command, "trainer.max_epochs=1", "run_dir=whole")
    stop(*command, "trainer.max_epochs=1", "run_dir=cut", stopping_at(1))
    stoker.run("resume=cut")
    assert same_weights("whole", "cut")
    assert checkpoint("last", "cut")["class_scores"]["loss"].dtype == torch.float32
