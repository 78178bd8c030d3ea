import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import stoker
from fixtures import PLANTED, TINY_RUN, same_weights, stopping_at, table, weights, write_dataset
from stoker import UserError
from text_fixtures import as_csv, reviews, write

IMAGES = ("data=image_folder", *TINY_RUN, "loader.batch_size=12", "model.dropout=0.3")
TEXT = (
    "model=text_scratch",
    "model.width=8",
    "loader.batch_size=4",
    "trainer.limit_train_batches=3",
)
SMALL = (*PLANTED, "loader=single", "trainer.max_epochs=2")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They would take most of the time of these many small runs."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **keywords: None)


def stop(*overrides):
    with pytest.raises(KeyboardInterrupt):
        stoker.run(*overrides)


def scores(run):
    return [
        (row["step"], row["val_loss"], bool(row["train_loss"]))
        for row in table(f"{run}/metrics.csv")
    ]


@pytest.mark.parametrize(
    ("kind", "overrides", "stops"),
    [
        ("images", [], range(1, 7)),
        ("images", ["sampler=weighted"], range(1, 7)),
        ("text", ["data=text"], range(1, 7)),
        ("text", ["data=text_stream", "data.steps_per_epoch=4"], [2, 3, 5]),
        ("images", ["trainer.accumulate_grad_batches=2", "loader.batch_size=5"], [1, 4, 7, 9]),
        ("images", ["trainer.max_steps=5", "sampler=deferred"], [2, 3, 4]),
    ],
    ids=str,
)
def test_a_run_that_is_stopped_at_each_step_ends_with_the_same_weights(
    pets, tmp_path, kind, overrides, stops
):
    texts = write(tmp_path / "a.csv", as_csv(reviews(80)))
    data = [f"data.root={pets}", *IMAGES] if kind == "images" else [f"data.root={texts}", *TEXT]
    command = [*data, "trainer.max_epochs=2", *overrides]
    whole = stoker.run(*command, "run_dir=whole")
    for at, batches in enumerate(stops):
        loader = ("loader.num_workers=0", "loader.num_workers=3")[at % 2]
        stop(*(["resume=cut"] if at else [*command, "run_dir=cut"]), stopping_at(batches), loader)
        assert json.loads(Path("cut/result.json").read_bytes())["status"] == "stopped"
    resumed = stoker.run("resume=cut", "loader.engine=processes")
    assert same_weights("whole", "cut") and same_weights("whole", "cut", "best")
    assert scores("cut") == scores("whole")
    for key in ("best_epoch", "per_class", "monitor"):
        assert resumed[key] == whole[key]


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


def test_auto_starts_and_then_continues_and_a_named_run_never_starts():
    Path("empty").mkdir()
    for missing in ("empty", "nowhere"):
        with pytest.raises(UserError, match=f"resume={missing}"):
            stoker.run(*SMALL, f"resume={missing}")
    command = (*SMALL, "run_dir=r", "resume=auto", stopping_at(2))
    stop(*command)
    first = stoker.run(*command)
    before = weights("r")
    again = stoker.run(*command)  # Nothing is left to do.
    assert (again["monitor"], again["speed"]) == (first["monitor"], first["speed"])
    assert all(torch.equal(before[name], value) for name, value in weights("r").items())
    stoker.run("resume=r", "trainer.max_epochs=3")
    assert sum(bool(row["train_loss"]) for row in table("r/metrics.csv")) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("loader.batch_size=4", "batch size changed from 8 to 4"),
        ("data.classes=[a,b]", "classes changed"),
        ("data.val_share=0.5", "number of training samples changed"),
        ("optim.lr=1", r"optim\.lr from 0\.001 to 1"),
    ],
)
def test_a_change_that_would_break_the_run_is_refused_and_leaves_it_be(change, message):
    stoker.run(*SMALL, "run_dir=r")
    before = {
        name: Path("r", name).read_bytes() for name in ("config.yaml", "result.json", "metrics.csv")
    }
    with pytest.raises(UserError, match=rf"{message}.*checkpoint="):
        stoker.run("resume=r", change)
    assert before == {name: Path("r", name).read_bytes() for name in before}


def test_an_edited_file_is_pointed_out(capsys):
    root = write_dataset(Path("pets"))
    stop(f"data.root={root}", *IMAGES, "trainer.max_epochs=1", "run_dir=r", stopping_at(1))
    shutil.copy(root / "train/cat/1.png", root / "train/cat/3.png")
    stoker.run("resume=r")
    assert "training files were moved or changed" in capsys.readouterr().err


def test_a_nan_stops_the_run_and_spares_the_last_good_checkpoint(monkeypatch):
    from stoker.models.classifier import Classifier

    step = Classifier.training_step
    monkeypatch.setattr(
        Classifier,
        "training_step",
        lambda self, batch: step(self, batch) * (1 if self.global_step < 7 else torch.nan),
    )
    with pytest.raises(UserError, match="turned NaN or infinite by step 8"):
        stoker.run(*SMALL, "run_dir=r", "save_minutes=0")
    assert torch.load("r/checkpoints/last.ckpt")["global_step"] == 7  # It is saved by time too.
    assert all(value.isfinite().all() for value in weights("r").values())


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_previous_checkpoint_whole():
    import resource

    stoker.run(*SMALL, "run_dir=whole")
    stop(*SMALL, "run_dir=r", stopping_at(2))
    before, limits = (
        Path("r/checkpoints/last.ckpt").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be saved.*resume="):
            stoker.run("resume=r")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir("r/checkpoints") == ["last.ckpt"]
    assert Path("r/checkpoints/last.ckpt").read_bytes() == before
    stoker.run("resume=r")
    assert same_weights("whole", "r")


def test_a_tracker_sees_one_run():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    stop(*SMALL, "run_dir=r", "logger=tensorboard", stopping_at(7))
    stoker.run("resume=r")
    [folder] = Path("r/tensorboard").iterdir()
    assert folder.name == yaml.safe_load(Path("r/config.yaml").read_bytes())["run_id"]
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("val_loss")] == [
        4,
        9,
    ]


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
        del old["drawn"], old["class_scores"], old["run"]["preprocessing"]["kind"]
        old["run"] = {
            key: old["run"][key] for key in ("format_version", "classes", "preprocessing")
        } | {"config": config}
        old["callbacks"] = {
            "BestCheckpoint": {"monitor": "val_accuracy", "best_model_score": torch.tensor(1.0)}
        }
        torch.save(old, path)
    assert stoker.run("resume=r", "trainer.max_epochs=2")["best_epoch"] == 1
    assert torch.load("r/checkpoints/last.ckpt")["global_step"] == 6
    assert len(stoker.load("r")(pets / "test/cat/1.png").labels) == 1
