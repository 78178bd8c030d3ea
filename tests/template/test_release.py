"""What users stored with a release, and wrote against it, still works. See `release/make.py`."""

import inspect
import json
import pkgutil
import shutil
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import stoker
from stoker.annotations import parameters_of
from stoker.config.compose import compose
from stoker.images.resize import antialiased
from stoker.moved import MOVED

from fixtures import TRAIN_PY, predict, python, result_of, slow, table, weights

FOLDER = Path(__file__).with_name("release")
FIRST, SECOND = "1b46b99", "2275635"
RECORDS = {
    commit: json.loads(zipfile.Path(FOLDER / f"{commit}.zip", "record.json").read_bytes())
    for commit in (FIRST, SECOND)
}
RUNS = [(commit, name) for commit, record in RECORDS.items() for name in record["runs"]]
QUICK = [(FIRST, "images"), (FIRST, "own_model"), (SECOND, "deep")]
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
    return RECORDS[commit]


@pytest.fixture
def released_rounding(commit, monkeypatch):
    """The first release resized and jittered with OpenCV, which rounds otherwise than the compiled
    code. Training would magnify that, and so hide any other difference."""
    if commit != FIRST:
        return

    def apply(crop, images, rng):
        shapes, size, made = np.array([image.shape[:2] for image in images]), crop.size, []
        for image, (top, left, *sides, flip, down, right) in zip(
            images, crop.windows(shapes, rng), strict=True
        ):
            box = image[top : top + sides[0], left : left + sides[1]]
            is_far = max(sides) > 1.25 * size
            box = antialiased(box, size, size) if is_far else cv2.resize(box, (size, size))
            moved = np.pad(box, [(size, size), (size, size), (0, 0)])[size + down :, size + right :]
            made.append(moved[:size, :size][:, :: -1 if flip else 1])
        return np.stack(made)

    def jitter(images, factors):
        grey, made = np.array([0.2989, 0.587, 0.114]), []
        for image, (brightness, contrast, saturation) in zip(
            images.permute(0, 2, 3, 1).numpy(), factors, strict=True
        ):
            mix = contrast * (saturation * np.eye(3) + (1 - saturation) * grey)
            offset = np.full((3, 1), (1 - contrast) * (cv2.mean(image)[:3] @ grey))
            made.append(cv2.transform(image, brightness * np.hstack([mix, offset])))
        return torch.from_numpy(np.stack(made)).permute(0, 3, 1, 2)

    monkeypatch.setattr("stoker.images.crops.Crop.apply", apply)
    monkeypatch.setattr("stoker.images.device.color_jitter", jitter)
    monkeypatch.setattr("stoker.images.augment.takes_one_pass", lambda transform: False)
    monkeypatch.setattr("stoker.images.data.ImageData.preparing", lambda data: {})


def assert_same_run(run, released):
    """To within rounding, as the release ran on another CPU."""
    torch.testing.assert_close(weights(run), weights(released), atol=1e-3, rtol=1e-3)
    drawn = [result_of(folder).get("per_class", {}).get("drawn") for folder in (run, released)]
    assert drawn[0] == drawn[1]


def fields(value, prefix=""):
    """The dotted name of every field, at any depth."""
    items = value.items() if isinstance(value, dict) else ()
    return {
        name for key, item in items for name in (prefix + key, *fields(item, f"{prefix}{key}."))
    }


@every_run
@pytest.mark.parametrize("state", ["finished", slow("stopped")])
def test_a_stored_run_loads_scores_and_predicts_as_it_did(record, name, state):
    run, source = f"runs/{name}/{state}", record["runs"][name]["input"]
    expected = record["runs"][name][state]
    assert stoker.load(run).classes == result_of(f"runs/{name}/finished")["data"]["classes"]
    scored = stoker.run("task=eval", f"checkpoint={run}", f"input={source}")
    assert scored["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)
    for row, before in zip(predict(run, source), expected["predictions"], strict=True):
        assert (Path(row["input"]).name, row.get("label")) == (before["input"], before.get("label"))
        for number in before.keys() & {"score", "output_0"}:
            assert float(row[number]) == pytest.approx(float(before[number]), abs=1e-4)


@every_run
def test_a_stopped_run_resumes_to_where_the_release_ended(record, released_rounding, name, capsys):
    run, finished = f"runs/{name}/stopped", f"runs/{name}/finished"
    [root] = [word for word in record["runs"][name]["command"] if word.startswith("data.root=")]
    result = stoker.run(f"resume={run}", root, "loader=single")
    assert "other scores" not in capsys.readouterr().err
    assert_same_run(run, finished)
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
def test_a_released_command_trains_the_same_weights(record, released_rounding, name):
    """A pretrained ViT now has a lower default rate, so it is given the one that it had."""
    rate = ["optim.lr=0.001"] if name == "pretrained" else []
    stoker.run(*record["runs"][name]["command"], *rate, "loader=single", "run_dir=again")
    assert_same_run("again", f"runs/{name}/finished")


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
    assert (data.settings.engine, data.settings.num_workers) == (preset.engine, preset.num_workers)
    assert data.settings.reasons["num_workers"] == "as asked"


@every_release
def test_every_import_path_and_target_resolves_and_takes_its_arguments(commit):
    assert len(RECORDS[commit]["paths"]) > 40
    for path, parameters in RECORDS[commit]["paths"].items():
        found = pkgutil.resolve_name(path)
        if parameters:  # A parameter may now be one that `**shared` passes on.
            taken = {*inspect.signature(found).parameters, *parameters_of(found)[0]}
            assert set(parameters) <= taken, path


@pytest.mark.slow
@every_release
def test_every_option_still_has_its_keys(commit):
    for choice, keys in RECORDS[commit]["keys"].items():
        assert set(keys) <= fields(OmegaConf.to_container(compose([choice]))), choice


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


def test_every_entry_of_the_table_of_moves_leads_somewhere():
    for old, new in MOVED.items():
        target, forwarded = pkgutil.resolve_name(new), pkgutil.resolve_name(f"stoker.{old}")
        assert forwarded is target or inspect.ismodule(forwarded), old
