import itertools
import os
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from stoker import UserError
from stoker.images import sources

from fixtures import noise, same_batches, slow, swap
from image_fixtures import assert_loads_like, write_dataset, write_image


def test_a_warm_run_decodes_nothing(load, pets, capsys):
    load(pets)
    assert "decoding 36 images" in capsys.readouterr().out
    load(pets, "seed=1", "data.cache=memory")
    assert "decoding" not in capsys.readouterr().out


@pytest.mark.parametrize("change", ["edited", "added", "removed", "moved", "store_size"])
def test_the_next_run_sees_a_change(load, tmp_path, change):
    root = write_dataset(tmp_path / "pets")
    before = list(load(root).test_dataloader())
    cat, more = root / "test" / "cat", []
    if change == "edited":
        write_image(cat / "1.png")
    elif change == "added":
        write_image(cat / "new.png")
    elif change == "removed":
        (cat / "1.png").unlink()
    elif change == "moved":
        shutil.move(cat / "1.png", root / "test" / "dog" / "moved.png")
    else:
        more = ["data.store_size=8"]
    after = list(load(root, *more).test_dataloader())
    assert not same_batches(before, after)
    assert same_batches(after, list(load(root, *more, "data.cache=none").test_dataloader()))


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        ((), "disk"),
        (("loader=small_data",), "memory"),
        (("loader=low_memory",), "disk"),
        (("loader=small_data", "data.cache=none"), "none"),
    ],
)
def test_cache_modes(load, pets, tmp_path, overrides, mode):
    datamodule = load(pets, *overrides)
    entry = datamodule.splits["train"].fields["image"].pixels.entry
    assert datamodule.summary.cache == mode
    assert (tmp_path / "cache").exists() == (mode != "none")
    assert (entry and entry.values.flags.owndata) == {"memory": True, "disk": False}.get(mode)


def test_a_cache_too_large_for_ram_is_mapped(load, pets, monkeypatch, capsys):
    memory = psutil.virtual_memory()._replace(available=9000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert load(pets, "data.cache=memory").summary.cache == "disk"
    assert "the rest is mapped" in capsys.readouterr().err


def test_an_unusable_cache_folder_is_an_error_unless_the_mode_is_auto(load, pets, tmp_path, capsys):
    blocked = f"data.cache_dir={write_image(tmp_path / 'a-file.png') / 'cache'}"
    assert load(pets, blocked).summary.cache == "none"
    assert "Decoding in every epoch instead" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot be used"):
        load(pets, blocked, "data.cache=disk")


def test_the_cache_is_never_put_in_the_data_folder(load, pets):
    with pytest.raises(UserError, match=r"inside the data folder.*data\.cache_dir"):
        load(pets, f"data.cache_dir={pets / 'cache'}")
    assert not (pets / "cache").exists()


@pytest.mark.parametrize(
    "more", [[], ["data.cache_ram_gb=0.000005"], slow(["loader.start_method=spawn"])], ids=str
)
def test_a_budget_caches_a_fixed_part_and_changes_no_pixel(load, pets, more):
    whole, part = load(pets), load(pets, "data.cache_disk_gb=0.00002", *more)
    assert 0.2 < part.summary.cached_share < 0.6 and part.summary.cache_bytes <= 20_000
    hot = part.splits["train"].fields["image"].pixels.entry.hot
    assert hot.nbytes == 5000 if "ram" in str(more) else hot is None
    assert_loads_like(part, whole)


def test_a_bad_image_beyond_the_budget_is_still_found(load, tmp_path):
    root = write_dataset(tmp_path / "pets")
    (root / "test/dog/1.png").write_bytes(b"")
    assert load(root, "data.cache_disk_gb=0.00002", "data.on_error=skip").summary.skipped == 1
    with pytest.raises(UserError, match=r"1\.png: the file is empty"):
        list(load(root, "data.cache_disk_gb=0.00002").test_dataloader())


def test_a_small_disk_caches_less_until_there_is_room(load, pets, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("stoker.cache.entries.disk_room", lambda folder: 9000)
        cramped = load(pets, "data.cache=disk")
    assert cramped.summary.cached_share < 0.5 and "has room for" in capsys.readouterr().err
    assert_loads_like(cramped, load(pets, "data.cache=none"))
    cramped.close()
    del cramped
    assert load(pets).summary.cached_share is None


@pytest.fixture
def twins(tmp_path):
    """Files of one name, size and time, as unpacking an archive of BMPs leaves them."""
    for seed, name in enumerate(("cat/0.bmp", "cat/1.bmp", "dog/0.bmp", "dog/1.bmp")):
        os.utime(write_image(tmp_path / "d" / name, noise(16, 16, seed)), (1e9, 1e9))
    return tmp_path / "d"


@pytest.mark.parametrize("pair", [("cat/0.bmp", "dog/0.bmp"), ("cat", "dog")], ids=str)
def test_the_next_run_sees_files_or_folders_that_changed_places(load, twins, pair):
    load(twins)
    swap(*(twins / name for name in pair))
    assert_loads_like(load(twins), load(twins, "data.cache=none"))


@pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of a file's last change")
def test_the_next_run_sees_a_file_that_was_overwritten_and_given_its_old_time(load, twins):
    load(twins)
    shutil.copy2(twins / "dog/0.bmp", twins / "cat/0.bmp")
    assert_loads_like(load(twins), load(twins, "data.cache=none"))


def test_a_mount_that_makes_up_file_numbers_is_not_decoded_again(load, twins, monkeypatch, capsys):
    def remounted(path, **options):
        stat = real(path, **options)
        if ".bmp" not in str(path):
            return stat
        values = {name: getattr(stat, name) for name in dir(stat) if name.startswith("st_")}
        return SimpleNamespace(**values | {"st_ino": next(numbers), "st_dev": next(numbers)})

    real, numbers = os.stat, itertools.count(7)
    monkeypatch.setattr(os, "stat", remounted)
    for is_first in (True, False, False):
        load(twins)
        assert ("decoding" in capsys.readouterr().out) == is_first


def test_a_first_run_reads_each_file_once_and_a_touch_decodes_none(load, monkeypatch, capsys):
    paths = [Path(f"d/{number % 2}/{number}.jpg") for number in range(200)]
    for number, path in enumerate(paths):
        write_image(path, noise(8, 8, number))
    opened, open_image = Counter(), sources.open_image
    monkeypatch.setattr(sources, "open_image", lambda p: opened.update([p]) or open_image(p))
    first = load(Path("d")).splits["train"].digest()
    # A few files are also tried beforehand, to foresee the cache's format and size.
    assert len(opened) == 200 and sum(count > 1 for count in opened.values()) <= 34
    assert "decoding" in capsys.readouterr().out
    os.utime(paths[0], (0, 0))
    assert load(Path("d")).splits["train"].digest() == first
    assert "decoding" not in capsys.readouterr().out
    assert load(Path("d"), "data.cache=none").splits["train"].digest() == first
