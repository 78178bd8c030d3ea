import gzip
import os
import pickle

import numpy as np
import pytest
import torch

import stoker
from stoker import UserError

from fixtures import datamodule, same_batches, slow

X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.int64)


def rows(root, *overrides, split="train"):
    data = datamodule(root, "data=arrays", "data.val_share=0", "sampler=sequential", *overrides)
    batches = list(data.dataloader(split))
    data.close()
    return data, *(
        torch.cat([b.get(key, b.get("image")) for b in batches]) for key in ("input", "label")
    )


def save(path, **arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".pt":
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    for name, array in arrays.items() if not path.suffix else ():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path / name, array)
    return path


@pytest.mark.parametrize("name", ["a.npz", "a.pt", "folder"])
@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "train_images train_labels test_images test_labels",
        "Xtrain Ytrain Xtest Ytest",
        "train/data train/targets test/data test/targets",
    ],
)
def test_the_usual_names_are_found(tmp_path, name, keys):
    root = save(tmp_path / name, **dict(zip(keys.split(), (X, Y, X[:9], Y[:9]), strict=True)))
    for split, count in (("train", 200), ("test", 9)):
        _, inputs, labels = rows(root, split=split)
        assert np.array_equal(inputs, X[:count]) and np.array_equal(labels, Y[:count])


def test_unnamed_and_oddly_named_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", X.astype(">f8"), Y)
    torch.save((torch.from_numpy(X), torch.from_numpy(Y)), tmp_path / "a.pt")
    assert np.array_equal(rows(tmp_path / "a.npz")[1], rows(tmp_path / "a.pt")[1])
    root = save(tmp_path / "b.npz", spectra=X, kind=Y, weight=Y)
    with pytest.raises(UserError, match=r"b\.npz\[spectra\].*data\.targets_key"):
        rows(root)
    assert np.array_equal(rows(root, "data.samples_key=spectra", "data.targets_key=kind")[2], Y)


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        (Y * 5 + 1, ["1", "6"]),
        (Y[:, None] * 1.0, ["0", "1"]),
        (np.eye(2)[Y], ["0", "1"]),
        (np.array(["no", "yes"])[Y], ["no", "yes"]),
    ],
)
def test_classes_come_in_many_forms(tmp_path, targets, classes):
    data, _, labels = rows(save(tmp_path / "a.npz", x=X, y=targets))
    assert data.classes == classes and np.array_equal(labels, Y)


@pytest.mark.parametrize("override", [slow("loader.start_method=spawn"), "loader=small_data"])
def test_arrays_are_mapped_or_held_and_never_sent_by_value(tmp_path, override):
    wide = np.tile(X, 100)
    data, inputs, _ = rows(save(tmp_path / "d", x=wide, y=Y), override)
    stored = data.splits["train"].fields["input"].array
    assert np.array_equal(inputs, wide) and len(pickle.dumps(stored)) < 1000
    assert stored.values.flags.owndata == (override == "loader=small_data")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_no_pickled_code_runs(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([Trap()]), y=Y)
    torch.save({"x": Trap()}, tmp_path / "a.pt")
    for name in ("a.npz", "a.pt"):
        with pytest.raises(UserError, match="pickled objects"):
            rows(tmp_path / name)
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:5]}, "must both count the samples"),
        (
            {"x": np.where(np.arange(200)[:, None] == 7, np.nan, X), "y": Y},
            "NaN or infinity in row 7",
        ),
        ({"x": X, "y": np.where(np.arange(200) == 3, np.nan, Y)}, "NaN or infinity in row 3"),
        ({"x_train": X, "y_train": Y, "x_val": X[:, :2], "y_val": Y}, "same dtype and shape"),
        ({"x_train": X, "y_train": Y, "x_val": X, "y_val": Y + 1}, "training lacks: 2"),
    ],
)
def test_faults_are_named(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        rows(save(tmp_path / "a.npz", **arrays))


@pytest.mark.slow
def test_classes_values_and_images_all_train(tmp_path):
    def score(metric, *overrides, **arrays):
        root = save(tmp_path / "a.npz", **arrays)
        return stoker.run("data=arrays", f"data.root={root}", "loader.batch_size=16", *overrides)[
            "metrics"
        ][metric]

    assert score("val_accuracy", x=X, y=Y) >= 0.9
    assert score("val_mae", "module=regressor", x=X, y=2 * X[:, :2]) < 0.6
    grey = (Y[:, None, None] * 200 + np.random.default_rng(0).random((200, 8, 8)) * 9).astype("u1")
    assert score("val_accuracy", "trainer.max_epochs=3", x=grey, y=Y) == 1


def test_mnists_idx_files_are_read_as_torchvision_leaves_them(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (20, 5, 4), np.uint8)
    labels = (np.arange(20) % 2).astype(np.uint8)
    (raw := tmp_path / "data/MNIST/raw").mkdir(parents=True)
    for split, count in (("train", 20), ("t10k", 6)):
        for name, array in (("images-idx3", images[:count]), ("labels-idx1", labels[:count])):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (raw / f"{split}-{name}-ubyte").write_bytes(data + array.tobytes())
            (raw / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data + array.tobytes()))
    data, found, found_labels = rows(tmp_path / "data")
    assert np.array_equal(found[:, 0], images) and np.array_equal(found_labels, labels)
    assert data.summary.counts["test"] == 6
    (raw / "train-images-idx3-ubyte").write_bytes(b"\0\0\x08\x03\0\0")
    with pytest.raises(UserError, match="idx3-ubyte cannot be read"):
        rows(tmp_path / "data")


def test_arrays_held_on_the_device_give_the_same_batches(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(1800.0).reshape(600, 3), y=np.arange(600) % 2)
    held, usual = (
        datamodule(tmp_path / "a.npz", "data=arrays", f"data.cache={mode}")
        for mode in ("device", "disk")
    )
    assert held.summary.cache == "device"
    assert all(
        same_batches([*held.dataloader(s)], [*usual.dataloader(s)]) for s in ("train", "val")
    )
