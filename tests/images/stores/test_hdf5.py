import numpy as np
import pytest

from stoker import UserError

from fixtures import noise
from image_fixtures import assert_loads_like, every_way, samples_in

h5py = pytest.importorskip("h5py")
PIXELS = np.stack([noise(16, 16, seed) for seed in range(10)])


@every_way
def test_one_file_of_every_split_gives_the_batches_of_the_folder(load, pets, tmp_path, overrides):
    with h5py.File(tmp_path / "pets.h5", "w") as file:
        for split in ("train", "test"):
            paths, file[f"{split}/labels"] = map(list, zip(*samples_in(pets, split), strict=True))
            images = file.create_dataset(f"{split}/images", len(paths), h5py.vlen_dtype(np.uint8))
            for at, path in enumerate(paths):
                images[at] = np.frombuffer(path.read_bytes(), np.uint8)
    assert_loads_like(load(tmp_path / "pets.h5", "data=hdf5", *overrides), load(pets))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "grey"])
def test_compressed_chunks_of_pixels_under_other_names(load, tmp_path, layout):
    stored = {"NHWC": PIXELS, "NCHW": PIXELS.transpose(0, 3, 1, 2), "grey": PIXELS[..., 0]}[layout]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=stored, chunks=(4, *stored.shape[1:]), compression="gzip")
        file["y"] = np.arange(10.0)[:, None] % 2 + 1
    plain = ("data=hdf5", "augment=none", "sampler=sequential", "data.val_share=0")
    with pytest.raises(UserError, match=r"no dataset images\. It has x, y.*data\.reader\.images"):
        load(tmp_path / "a.h5", *plain)
    with pytest.raises(UserError, match="no dataset labels"):
        load(tmp_path / "a.h5", *plain, "data.reader.images=x")
    data = load(tmp_path / "a.h5", *plain, "data.reader.images=x", "data.reader.labels=y")
    batch, expected = (
        next(iter(data.train_dataloader())),
        PIXELS[:8, ..., [0] * 3 if layout == "grey" else [0, 1, 2]],
    )
    assert np.array_equal(batch["image"].permute(0, 2, 3, 1), expected)
    assert (data.classes, batch["label"].tolist()) == (["1", "2"], [0, 1] * 4)


def test_floats_and_a_cut_off_file_are_refused(load, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["labels"] = PIXELS / 255, np.arange(10) % 2
    (tmp_path / "b.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:9000])
    with pytest.raises(UserError, match="must be uint8"):
        load(tmp_path / "a.h5", "data=hdf5")
    with pytest.raises(UserError, match=r"b\.h5 cannot be opened"):
        load(tmp_path / "b.h5", "data=hdf5")


def test_other_datasets_give_the_groups_and_the_splits(load, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["labels"], file["owner"] = (
            PIXELS,
            np.arange(10) % 2,
            np.arange(10) // 2,
        )
        file["part"] = ["train"] * 8 + ["test"] * 2
    data = load(tmp_path / "a.h5", "data=hdf5", "data.group_column=owner", "data.split_column=part")
    first, second = data.splits["val"].fields["image"].rows.tolist()
    assert data.splits["test"].fields["image"].rows.tolist() == [8, 9] and first // 2 == second // 2


def test_a_filter_that_h5py_lacks_is_named(load, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        unknown = {"chunks": True, "compression": 300, "allow_unknown_filter": True}
        file.create_dataset("images", PIXELS.shape, np.uint8, **unknown)
        file["labels"] = np.arange(10) % 2
    with pytest.raises(UserError, match=r"filter 300.*pip install hdf5plugin"):
        load(tmp_path / "a.h5", "data=hdf5")
