"""Every image is accounted for, none is on both sides, and a checkpoint knows its own."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import UserError

from fixtures import doctor, predict, table, write
from image_fixtures import TINY_RUN, labels_by_file, write_dataset, write_image, write_tree

needs_links = pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
FOLDERS = [
    "",
    "train",
    "train/cat",
    "train/dog/day 1",
    "val/cat",
    "test",
    "extra",
    "train/cat/test",
]
NAMES = ["a.png", "b.png", "notes.md", "labels.csv", ".hidden", "Thumbs.db"]
LINKS = ["..", "../..", "../dog", "nowhere"] if os.name != "nt" else []


def names_in(data):
    return {split: [own.name(n) for n in range(len(own))] for split, own in data.items()}


def loaded(root, **keys):
    with stoker.image_loader(root, image_size=8, cache="none", num_workers=0, **keys) as loader:
        return loader.data


@settings(max_examples=40)
@given(
    st.sets(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(NAMES)), max_size=12),
    st.sets(st.sampled_from([*LINKS, None]), max_size=3),
)
def test_every_file_under_the_root_is_used_once_or_is_left_out(files, links):
    root = write_tree(
        Path(tempfile.mkdtemp(dir=".")).resolve(), "train/cat/0.png", "train/dog/0.png"
    )
    write_tree(root, *{"val/cat/0.png" for at, _ in files if at == "val/cat"})
    write_tree(root, "test/0.png")
    for folder, name in files:
        path = root / folder / name
        write_image(path) if name.endswith(".png") else write(path, "x")
    linked = [root / f"train/cat/link{at}" for at in range(len(links - {None}))]
    for link, target in zip(linked, sorted(links - {None}), strict=True):
        link.symlink_to(target)

    data = loaded(root)
    used = [name for names in names_in(data).values() for name in names]
    everything = [str(Path(folder, name)) for folder, _, names in os.walk(root) for name in names]
    left_out = [own.name for own in data.left_out.listed]
    assert sorted(used + left_out) == sorted({*everything, *map(str, linked)})
    assert data.left_out.counts.total() == len(left_out)
    is_inside = any(folder == "train/cat/test" and name.endswith(".png") for folder, name in files)
    assert any("named as a split" in text for text in data.findings["splits"]) == is_inside


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 7)), min_size=12, max_size=50),
    st.sampled_from([{}, {"group_column": "patient"}, {"folds": 2, "fold": 1}]),
    st.integers(0, 9),
)
def test_no_path_and_no_group_is_on_both_sides(pets, rows, keys, seed):
    files = sorted(pets.glob("train/*/[0-3].*"))
    rows = [(0, 0), (11, 1), *rows]
    text = "".join(f"{files[n]},{files[n].parent.name},p{patient}\n" for n, patient in rows)
    listed = write(Path("a.csv"), "path,label,patient\n" + text)
    data = loaded(listed, val_share=0.3, seed=seed, **{"group_column": False} | keys)
    names = names_in(data)
    assert not set(names["train"]) & set(names.get("val", ()))
    assert sum(map(len, names.values())) + data.left_out.counts.total() == len(rows)
    if "group_column" in keys and "val" in names:
        train, val = ({rows[row][1] for row in data[s].rows} for s in ("train", "val"))
        assert not train & val


@needs_links
def test_broken_links_are_named_and_a_split_that_links_to_training_is_overlap(
    load, tmp_path, capsys
):
    root = write_tree(tmp_path / "d", "train/cat/1.png", "train/dog/2.png")
    (root / "test").symlink_to(tmp_path / "unmounted")
    (root / "val").symlink_to(root / "train")
    summary = load(root).summary
    assert (summary.left_out, summary.overlap) == ({"a broken link": 1}, {"val": 2})
    assert "2 of the 2 val samples are in training too" in capsys.readouterr().err


def test_folders_that_are_nested_without_end_are_refused(load, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.readers.tree.MAX_DEPTH", 5)
    root = write_tree(tmp_path / "d", "cat/1.png", "dog/a/b/c/d/e/f/g/2.png")
    with pytest.raises(UserError, match="over 5 folders deep"):
        load(root)


def test_a_folder_called_test_is_a_class_only_if_the_user_says_so(load, tmp_path):
    root = write_tree(tmp_path / "d", "ok/1.png", "bad/2.png", "test/3.png")
    data = load(root)
    assert data.classes == ["bad", "ok"] and labels_by_file(data, "test") == {"3.png": None}
    assert load(None, f"data.train={root}").classes == ["bad", "ok", "test"]
    assert load(None, f"data.train={root}", f"data.test={root / 'test'}").classes == ["bad", "ok"]


def test_classes_that_look_like_containers_can_be_confirmed(load, tmp_path):
    write(write_tree(tmp_path / "d", "images/1.png", "masks/1.png") / "labels.csv", "1.png,a")
    with pytest.raises(UserError, match=r"data\.targets=classes"):
        load(tmp_path / "d")
    assert load(tmp_path / "d", "data.targets=classes").classes == ["images", "masks"]


def test_folds_and_lists_of_the_same_images_decode_them_once(load, pets, tmp_path, capsys):
    files, seen = sorted(pets.glob("train/*/*")), []
    for fold in range(5):
        listed = [f"{path},{path.parent.name}\n" for at, path in enumerate(files) if at % 5 != fold]
        load(write(tmp_path / f"{fold}.csv", "".join(listed[::-1])), "data=image_list")
    assert capsys.readouterr().out.count("decoding") == 1
    for fold in range(5):
        seen += names_in(load(pets / "train", "data.folds=5", f"data.fold={fold}").splits)["val"]
    assert sorted(seen) == sorted(map(str, files))
    assert capsys.readouterr().out.count("decoding") <= 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write(write_dataset(folder / "d", [("train", 10)]) / "train/cat/notes.md", "")
    places = (
        f"data.root={folder / 'd'}",
        f"run_dir={folder / 'run'}",
        f"data.cache_dir={folder / 'c'}",
    )
    stoker.run("data=image_folder", *places, *TINY_RUN, "trainer.max_epochs=1")
    return folder


def test_a_run_names_what_it_left_out(trained):
    [row] = table(trained / "run/left_out.csv")
    assert (Path(row["name"]).name, row["reason"]) == ("notes.md", "a file of another kind")


@pytest.mark.slow
def test_eval_says_how_many_samples_were_trained_on(trained, pets, capsys):
    def trained_on(*overrides):
        return stoker.run("task=eval", f"checkpoint={trained / 'run'}", *overrides)["trained_on"]

    assert (trained_on(), trained_on(f"input={pets / 'test'}")) == (0, 0)
    assert "NOT held out" not in capsys.readouterr().out
    assert trained_on(f"data.root={trained / 'd'}") == 27
    assert "NOT held out: 27 of these samples" in capsys.readouterr().out
    try:
        shutil.move(trained / "d", "moved")
        assert trained_on("input=moved") == 27
    finally:
        shutil.move("moved", trained / "d")


def test_each_row_of_a_list_gets_a_prediction_or_a_reason(trained, pets):
    cat, dog = pets / "test/cat/0.jpg", pets / "test/dog/0.jpg"
    text = (
        f"id,path,camera,site\nk9,{dog},a,x\nk2,,a,x\nk5,gone.jpg,b,y\nk1,{cat},b,y\nk3,{dog},a,y\n"
    )
    rows = predict(trained / "run", write(Path("new.csv"), text), "data.on_error=skip")
    assert [(row["line"], row["id"], bool(row["label"]), bool(row["skipped"])) for row in rows] == [
        ("2", "k9", True, False),
        ("3", "k2", False, True),
        ("4", "k5", False, True),
        ("5", "k1", True, False),
        ("6", "k3", True, False),
    ]
    assert rows[0]["score"] == rows[4]["score"] != rows[3]["score"]


@pytest.mark.slow
def test_the_doctor_shows_the_manifests_findings(pets):
    files = [*pets.glob("train/*/*")] * 2
    text = "".join(f"{p},{p.parent.name.replace('cat', 'Dog')}\n" for p in files)
    listed = write(Path("d/train.csv"), "path,label\n" + text)
    write(Path("d/extra.csv"), text)
    checks = doctor("data=image_list", f"data.root={listed.parent}", *TINY_RUN, "loader=notebook")[
        "checks"
    ]
    found = {name: check["text"] for name, check in checks.items() if check["status"] == "warn"}
    assert "'Dog' and 'dog'" in found["labels"] and "extra.csv" in found["files"]
    assert "36 of the 72 samples" in found["splits"]
