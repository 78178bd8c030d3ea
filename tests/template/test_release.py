"""What users stored with a release, and wrote against it, still works. See `release/make.py`."""

import inspect
import json
import pkgutil
import shutil
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from omegaconf import OmegaConf
from PIL import Image
from release.make import read_predictions, rows_in, stored_loaders

import stoker
from stoker.core.annotations import parameters_of
from stoker.upgrade import MOVED, current_name

from fixtures import (
    TRAIN_PY,
    checkpoint,
    config_of,
    predict,
    python,
    result_of,
    slow,
    table,
    weights,
)

FOLDER = Path(__file__).with_name("release")
FIRST, SECOND, THIRD = "1b46b99", "2275635", "62e5754"
RECORDS = {
    commit: json.loads(zipfile.Path(FOLDER / f"{commit}.zip", "record.json").read_bytes())
    for commit in (FIRST, SECOND, THIRD)
}
RUNS = [(commit, name) for commit, record in RECORDS.items() for name in record["runs"]]
QUICK = [(FIRST, "images"), (FIRST, "own_model"), (SECOND, "deep")]
# These runs drew crops and colours, which now come out otherwise. So they are held to the samples
# of the steps that they had left, as taken by the last engine that gave the release's weights.
PETS_LEFT = ["dog/4 cat/3 bird/4 cat/2 bird/6 dog/2 dog/6 cat/5", "bird/1 cat/4"]
BANDS_LEFT = ["b/3 b/1 a/16 a/8 a/18 b/17 b/7 b/13", "a/10 b/11"]
ROWS_LEFT = [4, 13, 7, 1, 9, 2, 6, 16]
EARLY_STEPS_LEFT = {
    "images": PETS_LEFT,
    "pretrained": PETS_LEFT,
    "visits": ["dog/3 cat/0 bird/1 dog/6 dog/2 dog/5 cat/4"],
    "deep": ["1/16 1/10 0/4 0/9 0/5 1/14 1/18 1/12", "0/1 1/11"],
}
STEPS_LEFT = {
    FIRST: EARLY_STEPS_LEFT,
    SECOND: EARLY_STEPS_LEFT,
    THIRD: {
        "images": PETS_LEFT,
        "visits": ["dog/3 cat/1 bird/2 dog/6 dog/2 cat/6"],
        "deep": ["1/14 0/5 1/16 0/1 1/17 1/12 1/15 1/10"],
        "bands": BANDS_LEFT,
        "signed": BANDS_LEFT,
        "segmentation": [" ".join(f"images/{row}" for row in ROWS_LEFT)],
        "detection": [" ".join(f"train/train{row}" for row in ROWS_LEFT)],
        "contrastive": [
            "bird/6 bird/0 dog/1 cat/2 bird/4 cat/1 bird/5 dog/3",
            "cat/6 bird/1 cat/3",
        ],
    },
}
WATCH = f"+callbacks.names._target_={__name__}.Names"
every_release = pytest.mark.parametrize("commit", RECORDS)
every_run = pytest.mark.parametrize(
    ("commit", "name"), [run if run in QUICK else slow(*run) for run in RUNS]
)


@pytest.fixture
def commit():
    return FIRST


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    home = tmp_path_factory.mktemp("releases")
    for commit in RECORDS:
        shutil.unpack_archive(FOLDER / f"{commit}.zip", home / commit)
    return home


@pytest.fixture
def record(commit, unpacked, monkeypatch):
    """What a release noted. The user's folder, which has moved since, becomes the current one."""
    for folder in (FOLDER / "own", unpacked / commit):
        shutil.copytree(folder, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.syspath_prepend(
        shutil.copytree(FOLDER / "own", unpacked / "own", dirs_exist_ok=True)
    )
    # This registers the backbone of the recipes' runs with timm.
    import_module("my_models")
    return RECORDS[commit]


class Names(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        paths = map(Path, map(trainer.datamodule.splits["train"].name, batch["index"].tolist()))
        with open("steps.txt", "a", encoding="utf-8") as file:
            print(*(f"{path.parent.name}/{path.stem}" for path in paths), file=file)


def watched(name, commit):
    return [WATCH] if name in STEPS_LEFT[commit] else []


def assert_same_run(run, name, commit):
    """To within rounding, as the release ran on another CPU.

    The first release rounded resized pixels otherwise, which training magnifies. So its runs on
    images are held to their samples, their steps and roughly their training loss.
    """
    released = f"runs/{name}/finished"
    now, then = result_of(run), result_of(released)
    assert now.get("per_class", {}).get("drawn") == then.get("per_class", {}).get("drawn")
    assert checkpoint("last", run)["global_step"] == checkpoint("last", released)["global_step"]
    if left := STEPS_LEFT[commit].get(name):
        assert Path("steps.txt").read_text("utf-8").splitlines()[-len(left) :] == left
    elif (
        commit == FIRST and checkpoint("last", run)["run"]["preprocessing"].get("kind") == "images"
    ):
        losses = [[row["train_loss"] for row in table(f"{f}/metrics.csv")] for f in (run, released)]
        first, expected = (float(next(filter(None, column))) for column in losses)
        assert first == pytest.approx(expected, rel=0.01)
    else:
        torch.testing.assert_close(weights(run), weights(released), atol=1e-3, rtol=1e-3)


def fields(value, prefix=""):
    """The dotted name of every field, at any depth."""
    items = value.items() if isinstance(value, dict) else ()
    return {
        name for key, item in items for name in (prefix + key, *fields(item, f"{prefix}{key}."))
    }


@every_run
@pytest.mark.parametrize("state", ["finished", slow("stopped")])
@pytest.mark.slow
def test_a_stored_run_loads_scores_and_predicts_as_it_did(record, name, state):
    run, source = f"runs/{name}/{state}", record["runs"][name]["input"]
    expected = record["runs"][name][state]
    assert stoker.load(run).classes == result_of(f"runs/{name}/finished")["data"]["classes"]
    scored = stoker.run("task=eval", f"checkpoint={run}", f"input={source}")
    assert scored["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
    predictions = read_predictions(run, source)
    if name == "tagging":
        assert predictions == expected["predictions"]
    elif name == "segmentation":
        # The release enlarged the predicted classes. The logits are now upsampled instead.
        logits = stoker.load(run).outputs(sorted(Path(source).rglob("images/*")))
        masks = map(Image.fromarray, logits.argmax(axis=1).astype(np.uint8))
        size = np.shape(predictions)[:0:-1]
        as_released = [np.array(mask.resize(size, Image.Resampling.NEAREST)) for mask in masks]
        assert np.mean(np.equal(as_released, expected["predictions"])) > 0.995
        assert np.mean(np.equal(predictions, expected["predictions"])) > 0.9
    elif name == "detection":
        assert np.array(predictions) == pytest.approx(np.array(expected["predictions"]), abs=0.02)
    else:
        assert_same_rows(predictions, expected["predictions"])


def assert_same_rows(rows, expected):
    for row, before in zip(rows, expected, strict=True):
        assert (Path(row["input"]).name, row.get("label")) == (before["input"], before.get("label"))
        for number in before.keys() & {"score", "output_0", "perplexity", "embedding_0"}:
            assert float(row[number]) == pytest.approx(float(before[number]), abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("commit", [THIRD])
def test_a_stored_loader_state_gives_the_rest_of_its_epoch(record):
    for name, loader in stored_loaders().items():
        loader.load_state_dict(torch.load(f"states/{name}.pt"))
        assert [rows_in(batch) for batch in loader] == record["loaders"][name], name


@every_run
@pytest.mark.slow
def test_a_stopped_run_resumes_to_where_the_release_ended(record, commit, name, capsys):
    run, finished = f"runs/{name}/stopped", f"runs/{name}/finished"
    [root] = [word for word in record["runs"][name]["command"] if word.startswith("data.root=")]
    result = stoker.run(f"resume={run}", root, "loader=single", *watched(name, commit))
    assert "other scores" not in capsys.readouterr().err
    assert_same_run(run, name, commit)
    assert fields(result) >= fields(result_of(finished))
    assert len(json.loads(Path(run, "provenance.json").read_bytes())["starts"]) == 2
    assert sum(bool(row["train_loss"]) for row in table(f"{run}/metrics.csv")) == 2


@pytest.mark.slow
@every_run
def test_a_finished_run_keeps_its_scores_and_trains_further(record, name):
    run = f"runs/{name}/finished"
    [root] = [word for word in record["runs"][name]["command"] if word.startswith("data.root=")]
    before, again = result_of(run), stoker.run(f"resume={run}", root, "loader=single")
    assert again["best_epoch"] == before["best_epoch"]
    assert again["metrics"] == pytest.approx(before["metrics"], abs=1e-4)
    stoker.run(f"resume={run}", "trainer.max_epochs=3")
    assert torch.load(f"{run}/checkpoints/last.ckpt")["epoch"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDS[FIRST]["runs"])
def test_a_released_command_trains_as_it_did(record, name):
    """A pretrained ViT now has a lower default rate, so it is given the one that it had."""
    rate = ["optim.lr=0.001"] if name == "pretrained" else []
    command = record["runs"][name]["command"]
    stoker.run(*command, *rate, *watched(name, FIRST), "loader=single", "run_dir=again")
    assert_same_run("again", name, FIRST)


@pytest.mark.slow
@every_release
def test_a_stored_sweep_skips_its_finished_job_and_resumes_its_stopped_one(record):
    before = {result_of(job)["status"]: job for job in Path("runs/sweep").glob("[0-9]")}
    kept = (before["finished"] / "result.json").read_bytes()
    ran = python(TRAIN_PY, *record["sweep"])
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count("(finished earlier)") == ran.stdout.count("resume  from step") == 1
    assert (before["finished"] / "result.json").read_bytes() == kept
    rows = table("runs/sweep/sweep.csv")
    assert sorted((row["job"], row["status"]) for row in rows) == [(n, "finished") for n in "01"]


@every_release
def test_a_stored_preset_gives_its_settings(record):
    preset = OmegaConf.load("conf/loader/tuned.yaml")
    data = stoker.datamodule(*record["runs"]["images"]["command"], "loader=tuned")
    assert preset.tuned_for.format_version == 1
    assert (data.loaders.settings.engine, data.loaders.settings.num_workers) == (
        preset.engine,
        preset.num_workers,
    )
    assert data.loaders.settings.reasons["num_workers"] == "as asked"


def test_every_stored_target_resolves_and_takes_its_keys():
    assert len(RECORDS[SECOND]["paths"]) > 40 and len(RECORDS[THIRD]["paths"]) > 40
    from_the_run = {"data", "shared", "loader", "seed", "host"}
    for path, parameters in [*RECORDS[SECOND]["paths"].items(), *RECORDS[THIRD]["paths"].items()]:
        found = pkgutil.resolve_name(current_name(path))
        if parameters:  # A parameter may now be one that `**shared` passes on.
            taken = {*inspect.signature(found).parameters, *parameters_of(found)[0]}
            assert set(parameters) - from_the_run <= taken, path


def test_the_import_paths_in_the_second_manual_hold():
    for path in ("images.augment.Augment", "loading.plan.Sequential", "text.collate.PadCollate"):
        package, _, name = path.split(".")
        assert pkgutil.resolve_name(f"stoker.{path}") is getattr(
            pkgutil.resolve_name(f"stoker.{package}"), name
        )


@pytest.mark.slow
@every_release
def test_every_option_still_has_its_keys(commit):
    for choice, keys in RECORDS[commit]["keys"].items():
        # This recipe has another default augmentation now. The changelog gives this override.
        earlier = ["augment=recipe_views"] * (
            choice in ("data=recipe_contrastive", "experiment=contrastive")
        )
        assert set(keys) <= fields(OmegaConf.to_container(config_of(choice, *earlier))), choice


@pytest.mark.slow
@pytest.mark.parametrize("commit", [SECOND])
@pytest.mark.parametrize("name", ["images", "arrays", "text"])
def test_a_run_that_starts_from_a_stored_one_validates_on_none_of_its_samples(record, name):
    run, command = f"runs/{name}/finished", record["runs"][name]["command"]
    held = result_of(run)["data"]["counts"]["val"]
    started = stoker.run(*command, f"checkpoint={run}", "seed=7", "data.val_share=0.5")
    assert started["data"]["counts"]["val"] == held


def test_a_checkpoint_of_a_renamed_release_predicts(record):
    """The first release was one package, and a rename changed every `_target_`."""
    path, source = "runs/images/finished/checkpoints/best.ckpt", record["runs"]["images"]["input"]
    stored = torch.load(path)
    config = json.dumps(stored["run"]["config"]).replace('"stoker.', '"birdwatch.')
    torch.save(stored | {"run": stored["run"] | {"config": json.loads(config)}}, "renamed.ckpt")
    assert predict("renamed.ckpt", source) == predict(path, source)


def test_a_stored_network_predicts_where_its_module_is_not_known(record, capsys):
    run, source = "runs/own_model/finished", record["runs"]["own_model"]["input"]
    expected = predict(run, source)
    Path("conf/module/mine.yaml").unlink()
    assert predict(run, source) == expected and "network alone" in capsys.readouterr().err


def test_every_target_of_the_first_release_has_a_name_today():
    targets = [path for path in RECORDS[FIRST]["paths"] if ".models.batches" not in path]
    assert sum(current_name(target) != target for target in targets) > len(MOVED)
    assert all(pkgutil.resolve_name(current_name(target)) for target in targets)


def test_a_config_file_that_names_a_moved_target_is_told_the_new_name():
    with pytest.raises(stoker.UserError, match=r"It is now stoker_project\.module\.Classifier\."):
        stoker.run("module._target_=stoker.models.classifier.Classifier")
