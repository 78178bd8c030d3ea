import csv
import gc
import json
import multiprocessing
import threading
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from PIL import Image

import stoker
from fixtures import TINY_RUN, write_dataset, write_tree
from stoker import UserError
from stoker.datamodules.images import ImageDataModule


def train(root, *overrides):
    base = ("data=image_folder", f"data.root={root}", "trainer.max_epochs=2", "run_dir=run")
    return stoker.run(*base, *TINY_RUN, *overrides)


def checkpoint(name):
    return torch.load(f"run/checkpoints/{name}.ckpt", weights_only=True)


def logged(metric):
    with open("run/metrics.csv", encoding="utf-8") as file:
        return [float(row[metric]) for row in csv.DictReader(file) if row[metric]]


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
    assert (stored["format_version"], stored["classes"]) == (1, ["bird", "cat", "dog"])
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


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (("trainer.max_steps=3",), 3),
        (("trainer.max_steps=12", "trainer.max_epochs=null"), 12),
        (("trainer.accumulate_grad_batches=2", "optim=adamw"), 6),
        (("trainer.limit_train_batches=2", "trainer.gradient_clip_val=1"), 4),
        (("loader.drop_last=true",), 8),
    ],
)
def test_the_schedule_ends_with_the_run(pets, overrides, steps):
    assert {"val_accuracy", "test_accuracy"} <= set(train(pets, *overrides)["metrics"])
    assert checkpoint("last")["global_step"] == steps
    assert checkpoint("last")["lr_schedulers"][0]["_last_lr"] == [0, 0]


@pytest.mark.parametrize("batch_size", [32, 500])
def test_a_last_batch_of_one_and_a_dataset_smaller_than_a_batch_both_train(pets, batch_size):
    # At 8 pixels the last batch norm sees one value a sample.
    result = train(pets, f"loader.batch_size={batch_size}", "data.image_size=8")
    assert result["speed"]["samples_per_s"] * result["speed"]["training_s"] == pytest.approx(66)


@pytest.mark.parametrize("override", ["data.val_share=0", "trainer.limit_val_batches=0"])
def test_without_validation_the_final_weights_are_tested(pets, override):
    result = train(pets, override)
    assert result["best_epoch"] is None
    assert set(result["metrics"]) >= {"train_loss", "train_accuracy", "test_loss", "test_accuracy"}
    assert not [name for name in result["metrics"] if name.startswith("val")]
    assert checkpoint("best")["global_step"] == checkpoint("last")["global_step"] == 10


def test_an_unlabelled_test_split_gets_no_score(tmp_path, capsys):
    root = write_tree(write_dataset(tmp_path / "pets", [("train", 3)]), "test/1.png")
    assert "test_accuracy" not in train(root)["metrics"]
    assert "The test split has no labels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("monitor.metric=val_acc", "Did you mean val_accuracy"),
        ("trainer.precision=7", "Precision 7 is invalid"),
        ("+trainer.max_epoch=3", "max_epoch"),
        ("trainer.max_epochs=0", "would train nothing"),
        ("trainer.max_epochs=-1", "needs an end"),
        ("trainer.limit_train_batches=0.01", "limit_train_batches"),
    ],
)
def test_a_mistake_is_recorded_and_leaves_the_folder_usable(pets, override, message):
    with pytest.raises(UserError, match=message):
        train(pets, override, "trainer.accelerator=cpu")
    assert json.loads(Path("run/result.json").read_bytes())["status"] == "failed"
    assert not list(Path("run").rglob("*.ckpt"))


def test_a_run_never_overwrites_another_or_writes_into_the_data(pets):
    train(pets)
    with pytest.raises(UserError, match="already holds a run"):
        train(pets)
    assert json.loads(Path("run/result.json").read_bytes())["status"] == "finished"
    with pytest.raises(UserError, match=r"inside the data folder.*run_dir"):
        train(pets, f"run_dir={pets / 'run'}")
    assert not (pets / "run").exists()


def test_runs_leave_no_thread_process_or_open_file_behind(pets):
    def held():
        for thread in threading.enumerate():  # A closed queue's thread shuts its pipe as it ends.
            if thread.name == "QueueFeederThread":
                thread.join(10)
        gc.collect()
        process = psutil.Process()
        files = process.num_fds() if hasattr(process, "num_fds") else 0
        return threading.active_count(), len(multiprocessing.active_children()), files

    def both_engines():
        return {
            train(pets, "run_dir=null", f"loader.engine={engine}")["run_dir"]
            for engine in ("threads", "processes")
        }

    folders = both_engines()
    level = held()
    folders |= both_engines() | both_engines()
    assert all(now <= before for now, before in zip(held(), level, strict=True)), (level, held())
    assert len(folders) == 6
