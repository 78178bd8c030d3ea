import os
import unicodedata

import pytest
import torch

from stoker import UserError

from image_fixtures import labels_by_file, write_image, write_tree

TRAIN = {"1.png": "cat", "2.png": "dog"}


def test_a_batch_is_a_dict_of_uint8_images_labels_and_rows(load, pets):
    datamodule = load(pets)
    assert datamodule.classes == ["bird", "cat", "dog"]
    assert datamodule.summary.counts == {"train": 33, "val": 3, "test": 9}
    batch = next(iter(datamodule.train_dataloader()))
    assert {key: (value.dtype, value.shape) for key, value in batch.items()} == {
        "image": (torch.uint8, (8, 3, 16, 16)),
        "label": (torch.int64, (8,)),
        "index": (torch.int64, (8,)),
    }
    train, val = (
        {split.name(n) for n in range(len(split))}
        for split in map(datamodule.splits.get, ("train", "val"))
    )
    assert len(train | val) == 36


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train/{}", "val/{}", "test/{}"),
        ("Train/{}", "Validation/{}", "TEST/{}"),
        ("training/{}", "dev/{}", "testing/{}"),
        ("training_set/{}", "valid/{}", "testSet/{}"),
        ("train2017/{}", "val2017/{}", "test2017/{}"),
        ("seg_train/seg_train/{}", "seg_val/seg_val/{}", "seg_test/seg_test/{}"),
        ("archive/pets/train/{}", "archive/pets/val/{}", "archive/pets/test/{}"),
        ("train/{}/day 1/images", "val/{}/images", "test/{}/images"),
        ("{}/train", "{}/val", "{}/test"),
    ],
)
def test_ordinary_layouts(load, tmp_path, train, val, test):
    files = [(train, "cat", 1), (train, "dog", 2), (val, "dog", 3), (test, "cat", 4)]
    root = write_tree(tmp_path / "数据 (1)", *(f"{at.format(c)}/{n}.png" for at, c, n in files))
    datamodule = load(root)
    assert labels_by_file(datamodule) == TRAIN
    assert labels_by_file(datamodule, "val") == {"3.png": "dog"}
    assert labels_by_file(datamodule, "test") == {"4.png": "cat"}


def test_splits_can_be_named_one_by_one(load, tmp_path):
    root = write_tree(tmp_path / "d", "a/cat/1.png", "a/dog/2.png", "b/dog/3.png")
    for given in (f"data.train={root / 'a'}", f"data.root={root / 'a'}"):
        datamodule = load(None, given, f"data.val={root / 'b'}")
        assert labels_by_file(datamodule) == TRAIN
        assert labels_by_file(datamodule, "val") == {"3.png": "dog"}


@pytest.mark.parametrize("names", [("bus", "train"), ("bullet_train", "test_tube", "train")])
def test_a_class_can_be_called_train(load, tmp_path, names):
    root = write_tree(tmp_path / "things", *(f"{name}/{name}.png" for name in names))
    assert labels_by_file(load(root)) == {f"{name}.png": name for name in names}


def test_litter_is_neither_samples_nor_classes(load, tmp_path):
    root = write_tree(tmp_path / "pets", "train/cat/1.png", "train/dog/2.png")
    for path in [
        "__MACOSX/train/cat/1.png",
        "train/.ipynb_checkpoints/1.png",
        "train/cat/.ipynb_checkpoints/1-checkpoint.png",
        "train/cat/._1.png",
        "train/cat/@eaDir/1.png/thumb.png",
        "train/cat/1.png~",
        "train/cat/Thumbs.db",
        "train/cat/ehthumbs.db",
        "train/cat/ethumbs.db",
        "train/cat/hthumbs.db",
        "train/$RECYCLE.BIN/1.png",
    ]:
        write_image(root / path, format="PNG")
    assert labels_by_file(load(root)) == TRAIN


def test_odd_names_load_once_and_other_files_are_mentioned(load, tmp_path, capsys):
    root = write_tree(tmp_path / "pets", "猫/A.JPG", "猫/my café [1].jpeg", "狗/b.PNG", "cover.png")
    write_image(root / "狗/no_suffix", format="JPEG")
    (root / "狗/b.xml").write_text("<box/>", encoding="utf-8")
    assert labels_by_file(load(root, "data.val_share=0")) == {
        "A.JPG": "猫",
        "my café [1].jpeg": "猫",
        "b.PNG": "狗",
        "no_suffix": "狗",
    }
    said = capsys.readouterr()
    assert "b.xml" in said.out
    assert "cover.png" in said.err


def test_numbered_classes_are_in_order_of_number(load, tmp_path):
    root = write_tree(tmp_path / "digits", "10/a.png", "2/b.png", "1/c.png")
    assert load(root).classes == ["1", "2", "10"]


def test_both_spellings_of_an_accent_are_one_class(load, tmp_path):
    decomposed = unicodedata.normalize("NFD", "café")
    root = write_tree(
        tmp_path / "d", "train/café/1.png", "train/tea/2.png", f"val/{decomposed}/3.png"
    )
    assert labels_by_file(load(root), "val") == {"3.png": "café"}


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_links_are_followed_but_not_in_circles(load, tmp_path):
    root = write_tree(tmp_path / "pets", "cat/1.png", "../elsewhere/2.png")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat/again").symlink_to(root / "cat")
    assert labels_by_file(load(root)) == TRAIN
    (root / "cat/gone.png").symlink_to(tmp_path / "nothing")
    with pytest.raises(UserError, match=r"gone\.png: No such file"):
        load(root)


@pytest.mark.parametrize("where", ["test", "test/images", "test/test", "test/unknown"])
def test_a_test_split_may_have_no_labels(load, tmp_path, where):
    root = write_tree(tmp_path / "pets", "train/cat/1.png", "train/dog/2.png", f"{where}/3.png")
    datamodule = load(root)
    assert datamodule.summary.unlabelled == ["test"]
    assert labels_by_file(datamodule, "test") == {"3.png": None}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/cat/", "train/dog/", "val/eel/"], r"val split.*lacks: eel\. .* are cat, dog"),
        (["train/cat/", "train/dog/", "test/Cat/"], "test split.*lacks: Cat"),
        (["train/cat/", "train/dog/", "train/eel/.keep"], "hold no images: .*eel"),
        (["train/cat/", "train/dog/", "val/"], "val split.*images but no class folders"),
        (["train/", "test/"], "train split.*images but no class folders"),
        (["train/cat/", "train/dog/", "val/cat/", "dev/cat/"], r"more than one val.*data\.val="),
        (["train/steam/", "car/red/"], r"splits or of classes.*data\.train="),
        (["val/cat/", "val/dog/", "test/cat/"], "no training split"),
        (["cat/", "dog/", "pets/cat/", "pets/dog/"], "pets is not a class"),
        (["cat/"], "two classes or more.*only 'cat'"),
        ([""], "images but no class folders"),
    ],
)
def test_mistakes_name_their_cause(load, tmp_path, files, message):
    root = write_tree(tmp_path / "pets", *(f"{start}1.png" for start in files))
    with pytest.raises(UserError, match=message):
        load(root)


def test_a_missing_or_wrong_root_is_an_error(load, pets):
    with pytest.raises(UserError, match=r"data\.root=.*does not exist.*Did you mean .*pets\?"):
        load(f"{pets}z")
    with pytest.raises(UserError, match=r"data\.root=PATH"):
        load(None)
    with pytest.raises(UserError, match="is a file, not a folder"):
        load(pets / "train/cat/0.jpg")
