"""An image is known by its bytes, whatever its name, its place and its times."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import stoker

from fixtures import noise, same_batches, same_weights, stop, stopping_at
from image_fixtures import TINY_RUN, labels_by_file, write_image


@pytest.mark.parametrize("keys", [["data.val_share=0.3"], ["data.folds=3", "data.fold=2"]], ids=str)
def test_copies_of_a_file_stay_on_one_side(load, pets, tmp_path, keys):
    root = shutil.copytree(pets / "train", tmp_path / "twice")
    for path in [*root.glob("*/*")]:
        path = path.rename(path.with_name(path.parent.name + path.name))
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    data = load(root, *keys)
    held = {*labels_by_file(data, "val")}
    originals = {name for name in held if not name.startswith("copy")}
    assert len(originals) == 12 and held == originals | {f"copy of {name}" for name in originals}


def test_identical_images_of_a_store_stay_on_one_side(load, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = np.stack([noise(8, 8, seed=n % 20) for n in range(60)])
        file["labels"] = np.arange(60) % 2
    splits = load(tmp_path / "a.h5", "data=hdf5", "data.val_share=0.3").splits
    train, val = ({*splits[name].fields["image"].rows % 20} for name in ("train", "val"))
    assert len(val) == 6 and not train & val


def test_a_copy_in_another_split_is_overlap(load, pets, tmp_path):
    root = shutil.copytree(pets, tmp_path / "pets")
    shutil.copy(root / "train/cat/3.png", root / "test/cat/other name.png")
    assert load(root).summary.overlap == {"test": 1}


@pytest.mark.parametrize("count", [4, 300])
def test_an_archive_unpacked_over_the_data_is_noticed(load, tmp_path, no_change_times, count):
    def unpack(seed):
        for number in range(count):
            path = tmp_path / f"d/{number % 2}/{number}.bmp"
            os.utime(write_image(path, noise(16, 16, seed + number)), (1000, 1000))

    def batches(*keys):
        return list(load(tmp_path / "d", *keys).dataloader("train"))

    unpack(0)
    before = batches()
    unpack(1000)
    assert same_batches(after := batches(), batches("data.cache=none"))
    assert not same_batches(after, before)


@pytest.mark.slow
def test_a_copy_of_the_data_resumes_in_silence_and_is_known_to_eval(pets, capsys):
    command = ("data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=4")
    stoker.run(*command, "run_dir=whole")
    stop(*command, "run_dir=cut", stopping_at(3))
    copied = shutil.copytree(pets, Path("../elsewhere").resolve(), copy_function=shutil.copyfile)
    capsys.readouterr()
    stoker.run("resume=cut", f"data.root={copied}")
    assert not capsys.readouterr().err and same_weights("whole", "cut")
    assert stoker.run("task=eval", "checkpoint=whole", f"input={copied}/train")["trained_on"] == 33
