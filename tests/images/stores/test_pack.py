import runpy

import pytest

import stoker
from stoker import UserError

from fixtures import PROJECT
from image_fixtures import assert_loads_like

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
