import os
import runpy

import pytest

import stoker
from stoker import UserError

from fixtures import PROJECT, files_limited_to
from image_fixtures import assert_loads_like, write_tree

pack = runpy.run_path(str(PROJECT / "scripts/pack.py"))["pack"]


@pytest.mark.parametrize("form", ["webdataset", "lmdb", "hdf5"])
def test_a_packed_folder_gives_the_same_batches(load, pets, tmp_path, form):
    pytest.importorskip({"hdf5": "h5py"}.get(form, form))
    pack(str(pets), str(tmp_path / "packed"), form, 16)
    assert_loads_like(load(tmp_path / "packed", f"data={form}"), load(pets))


def test_arrays_keep_the_classes_and_nothing_is_overwritten(pets, tmp_path):
    pack(str(pets), str(tmp_path / "packed"), "npy", 16)
    data = stoker.datamodule("data=arrays", f"data.root={tmp_path / 'packed'}")
    batch = next(iter(data.test_dataloader()))
    assert data.classes == ["bird", "cat", "dog"]
    assert batch["image"].float().mean(dim=(2, 3)).argmax(dim=1).tolist() == batch["label"].tolist()
    for target, message in (
        (tmp_path / "packed", "not empty"),
        (pets / "packed", "inside the data"),
    ):
        with pytest.raises(UserError, match=message):
            pack(str(pets), str(target), "npy", 16)


@pytest.mark.parametrize("form", ["hdf5", "npy"])
def test_class_names_come_through_as_they_are(load, tmp_path, form):
    names = sorted([",a", "1.5", "7 up", "b, 3", *([":c", "d\te"] if os.name != "nt" else [])])
    root = write_tree(tmp_path / "d", *(f"{name}/1.png" for name in names))
    pack(str(root), str(tmp_path / "packed"), form, 16)
    data = "arrays" if form == "npy" else form
    assert stoker.datamodule(f"data={data}", f"data.root={tmp_path / 'packed'}").classes == names


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
@pytest.mark.parametrize("name", ["new\nline", "edge "])
def test_a_name_that_the_class_file_cannot_hold_is_refused(tmp_path, name):
    root = write_tree(tmp_path / "d", "a/1.png", f"{name}/1.png")
    with pytest.raises(UserError, match="Rename the class"):
        pack(str(root), str(tmp_path / "packed"), "hdf5", 16)
    assert not list(tmp_path.glob("packed*"))


@pytest.mark.parametrize("form", ["webdataset", "npy"])
def test_a_full_disk_leaves_no_part_of_a_pack(pets, tmp_path, form):
    with files_limited_to(9000), pytest.raises(OSError, match="too large"):
        pack(str(pets), str(tmp_path / "packed"), form, 16)
    assert not list(tmp_path.glob("packed*"))
