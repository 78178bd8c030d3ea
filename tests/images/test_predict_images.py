"""A checkpoint stands alone: for `task=eval`, `task=predict`, `stoker.load` and a new run."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
import stoker_project
from stoker import UserError

from fixtures import keep_only_checkpoint, predict, table, weights, write
from image_fixtures import TINY_RUN, write_dataset


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint whose data, cache and run folder are all gone."""
    kept, gone = tmp_path_factory.mktemp("kept"), tmp_path_factory.mktemp("gone")
    data = ("data=image_folder", f"data.root={write_dataset(gone / 'pets')}", *TINY_RUN)
    keep_only_checkpoint(data, gone, kept / "images.ckpt")
    shutil.rmtree(gone, ignore_errors=True)  # Windows keeps the files that are still mapped.
    return kept


def edited(checkpoint, change):
    stored = torch.load(checkpoint, weights_only=True)
    change(stored)
    torch.save(stored, "edited.ckpt")
    return "edited.ckpt"


@pytest.mark.slow
def test_images_are_predicted_alike_from_a_folder_a_list_a_file_and_python(trained, pets):
    rows = predict(trained / "images.ckpt", pets / "test")
    paths = [row["input"] for row in rows]
    assert [row["label"] for row in rows] == [Path(path).parent.name for path in paths] and len(
        rows
    ) == 9
    labels, scores = stoker.load(trained / "images.ckpt")(paths)
    assert labels == [row["label"] for row in rows]
    assert scores == pytest.approx([float(row["score"]) for row in rows], abs=1e-5)
    listed = predict(trained / "images.ckpt", write(Path("list.txt"), "\n".join(paths[::-1])))
    assert [(row["input"], row["label"]) for row in listed] == list(
        zip(paths, labels, strict=True)
    )[::-1]
    assert predict(trained / "images.ckpt", paths[4])[0]["label"] == labels[4]


@pytest.mark.plots
def test_eval_lists_the_surest_mistakes_and_keeps_the_models_labels(trained, pets):
    shutil.copytree(pets / "test", "other", ignore=shutil.ignore_patterns("bird"))
    shutil.copy(pets / "test/bird/1.png", "other/dog/wrong.png")
    result = stoker.run(
        "task=eval", f"checkpoint={trained / 'images.ckpt'}", "input=other", "run_dir=e"
    )
    assert result["metrics"]["test_accuracy"] == pytest.approx(6 / 7)
    assert result["per_class"]["recall"] == {"cat": 1, "dog": 0.75}
    [mistake] = table("e/mistakes.csv")
    assert (Path(mistake["input"]).name, mistake["label"], mistake["predicted"]) == (
        "wrong.png",
        "dog",
        "bird",
    )
    assert Path("e/confusion.png").exists()


def test_an_unreadable_image_is_an_error_or_is_listed(trained, pets):
    shutil.copytree(pets / "test/cat", "some")
    Path("some/1.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"1\.png: the file is empty"):
        predict(trained / "images.ckpt", "some")
    rows = predict(trained / "images.ckpt", "some", "data.on_error=skip")
    assert [(Path(row["input"]).name, row["label"], row["skipped"]) for row in rows] == [
        ("0.jpg", "cat", ""),
        ("1.png", "", "the file is empty"),
        ("2.jpg", "cat", ""),
    ]


@pytest.mark.slow
def test_eval_repeats_the_runs_own_test_for_any_kind_of_data(pets):
    np.savez("a.npz", x=np.arange(60.0)[:, None], y=np.arange(60) / 7)
    commands = {
        "test_loss": (f"data.root={pets}", *TINY_RUN),
        "test_mae": ("experiment=regression", "data.train.count=99", "loader=single"),
        "val_mae": ("data=arrays", "data.root=a.npz", "module=regressor", "seed=4"),
    }
    for metric, command in commands.items():
        run = stoker.run(*command, "trainer.max_epochs=1")
        again = stoker.run("task=eval", f"checkpoint={run['run_dir']}")
        assert again["metrics"][metric] == pytest.approx(run["metrics"][metric])
    outputs = stoker.load(run["run_dir"]).outputs(np.arange(60.0)[:, None])
    assert [float(row["output_0"]) for row in predict(run["run_dir"], "a.npz")] == pytest.approx(
        outputs[:, 0].tolist(), rel=1e-4
    )


def test_it_loads_after_compiling_and_after_the_package_was_renamed(trained, pets):
    def change(stored):
        state = stored["state_dict"]
        stored["state_dict"] = {
            k.replace("network.", "network._orig_mod."): v for k, v in state.items()
        }
        renamed = json.dumps(stored["run"]["config"]).replace(
            f'"{stoker_project.__name__}.', '"old_name.'
        )
        stored["run"]["config"] = json.loads(renamed)

    image = pets / "test/cat/1.png"
    assert stoker.load(edited(trained / "images.ckpt", change))(image) == stoker.load(
        trained / "images.ckpt"
    )(image)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    "where", ["model", "model.width", "module", "data.augment.val", "data.sampler", "pickle"]
)
def test_a_checkpoint_cannot_call_what_it_names(trained, pets, where):
    def change(stored):
        node, (*parents, key) = stored["run"]["config"], where.split(".")
        for parent in parents:
            node = node[parent]
        node[key] = Trap() if where == "pickle" else {"_target_": "os.mkdir", "path": "sprung"}

    other = [f"input={pets / 'test'}"] * (where != "data.sampler")
    with pytest.raises(UserError, match=r"allow_targets=\[os\.mkdir\]|pickled objects"):
        stoker.run("task=eval", f"checkpoint={edited(trained / 'images.ckpt', change)}", *other)
    assert not os.path.exists("sprung")


def test_a_checkpoint_cannot_hide_a_call_in_an_interpolation(trained):
    hidden = "${oc.create:{_target_: os.mkdir, path: sprung}}"
    path = edited(
        trained / "images.ckpt", lambda c: c["run"]["config"]["model"].update(width=hidden)
    )
    with pytest.raises(UserError, match="interpolation"):
        stoker.load(path)
    assert not os.path.exists("sprung")


def test_another_image_size_is_obeyed_and_other_settings_of_training_are_refused(trained, pets):
    sides = []
    predictor = stoker.load(trained / "images.ckpt", "data.image_size=32")
    predictor.network.register_forward_pre_hook(lambda _, given: sides.append(given[0].shape[2:]))
    predictor(pets / "test/cat/1.png")
    assert sides == [(32, 32)]
    for key in ("data.channels=1", "data.store_size=99", "+augment.val.flip=1"):
        with pytest.raises(UserError, match=r"as it did in training, so \S+ cannot change"):
            predict(trained / "images.ckpt", pets / "test", key)


def test_a_network_of_one_size_refuses_another(pets, monkeypatch):
    source = "from torch import nn\ndef flat(num_classes):\n"
    write(Path("my_flat.py"), f"{source} return nn.Sequential(nn.Flatten(), nn.Linear(768, 3))")
    monkeypatch.syspath_prepend(Path.cwd())
    model = ("~model", "+model._target_=my_flat.flat", "data.image_size=16")
    stoker.run(f"data.root={pets}", *model, "trainer.max_epochs=1", "run_dir=run")
    with pytest.raises(UserError, match=r"16 pixels, and cannot take data\.image_size=32"):
        stoker.run(
            "task=eval", "checkpoint=run", "allow_targets=[my_flat.flat]", "data.image_size=32"
        )


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [(None, torch.float32), ("bf16-mixed", torch.bfloat16), ("64-true", torch.float64)],
)
def test_a_typed_precision_is_obeyed(trained, pets, precision, dtype):
    predictor = stoker.load(
        trained / "images.ckpt", *[f"trainer.precision={precision}"] * bool(precision)
    )
    found = []
    predictor.network.register_forward_hook(lambda *arguments: found.append(arguments[2].dtype))
    assert predictor(pets / "test/cat/1.png").labels == ["cat"] and found == [dtype]


def test_a_newer_or_cut_off_checkpoint_is_refused(trained):
    with pytest.raises(UserError, match="newer version"):
        stoker.load(
            edited(trained / "images.ckpt", lambda stored: stored["run"].update(format_version=9))
        )
    Path("cut.ckpt").write_bytes((trained / "images.ckpt").read_bytes()[:5000])
    with pytest.raises(UserError, match="cut off"):
        stoker.load("cut.ckpt")


@pytest.mark.parametrize("classes", ["same", "renamed", "fewer"])
@pytest.mark.slow
def test_a_new_run_starts_from_its_weights_with_a_new_head_for_other_classes(trained, classes):
    root = write_dataset(Path("pets"), [("train", 4)]) / "train"
    if classes != "same":
        shutil.move(root / "dog", root / "fox" if classes == "renamed" else "away")
    frozen = ("optim.lr=0", "trainer.max_epochs=1", "data.image_size=16", "run_dir=r")
    stoker.run(
        "data=image_folder", f"data.root={root}", f"checkpoint={trained / 'images.ckpt'}", *frozen
    )
    old, new = torch.load(trained / "images.ckpt")["state_dict"], weights("r")
    assert torch.equal(old["network.features.0.0.weight"], new["network.features.0.0.weight"])
    assert torch.equal(old["network.head.1.bias"], new["network.head.1.bias"]) == (
        classes == "same"
    )
