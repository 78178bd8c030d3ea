import pytest

from stoker import UserError

from image_fixtures import assert_loads_like, every_way, samples_in

lmdb = pytest.importorskip("lmdb")


def write(root, pets, first=1, without=None):
    root.mkdir()
    for split in ("train", "test"):
        samples = samples_in(pets, split)
        with lmdb.open(str(root / split)) as database, database.begin(write=True) as writing:
            writing.put(b"num-samples", b"%d" % len(samples))
            for at, (path, name) in enumerate(samples, first):
                writing.put(b"image-%09d" % at, path.read_bytes())
                writing.put(b"label-%09d" % at, name.encode())
            writing.delete(without or b"nothing")
        (root / split / "lock.mdb").unlink()
    return root


@every_way
def test_a_database_gives_the_batches_of_the_folder(load, pets, tmp_path, overrides):
    root = write(tmp_path / "db", pets, first=len(overrides) % 2)
    load(root, "data=lmdb")  # It is open twice over.
    assert_loads_like(load(root, "data=lmdb", *overrides), load(pets))
    assert not list(root.rglob("lock.mdb"))


@pytest.mark.parametrize("key", ["num-samples", "image-000000003", "label-000000003"])
def test_a_missing_key_is_named(load, pets, tmp_path, key):
    with pytest.raises(UserError, match=key):
        load(write(tmp_path / "db", pets, without=key.encode()), "data=lmdb")


def test_a_cut_off_database_is_named(load, pets, tmp_path):
    path = write(tmp_path / "db", pets) / "train/data.mdb"
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(UserError, match=r"data\.mdb (is cut off|cannot be opened)"):
        load(tmp_path / "db", "data=lmdb")
