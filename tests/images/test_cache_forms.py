"""The cache as JPEG, on the device, and when its build is interrupted."""

import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import stoker
from stoker import UserError
from stoker.cache import entries
from stoker.core.host import detect_host
from stoker.images.sources import Files

from fixtures import (
    assert_resumes_exactly,
    doctor,
    failed,
    predict,
    same_batches,
    same_weights,
    slow,
    swap,
)
from image_fixtures import TINY_RUN, smooth, write_dataset, write_image

JPEG = "data.store_format=jpeg"


def batches(data):
    return [batch for split in data.splits for _ in range(2) for batch in data.dataloader(split)]


@pytest.mark.parametrize(
    "way",
    [
        "data.cache=none",
        "data.cache=memory",
        "data.cache=device",
        "data.cache_disk_gb=0.00001",
        "loader.num_workers=0",
        slow("loader.start_method=spawn"),
    ],
)
@pytest.mark.slow
def test_jpeg_gives_the_same_batches_in_every_mode(load, pets, way):
    expected = batches(load(pets, JPEG, "augment=cifar"))
    assert same_batches(batches(load(pets, JPEG, "augment=cifar", way)), expected)
    assert not same_batches(batches(load(pets, "augment=cifar")), expected)


def test_the_jpeg_cache_is_small_and_holds_what_pillow_would_make_of_each_image(load, tmp_path):
    for number in range(4):
        write_image(tmp_path / f"photos/{number % 2}/{number}.png", smooth(300, 400, number))
    raw, jpeg = (load(tmp_path / "photos", "data.store_size=256", *own) for own in ([], [JPEG]))
    assert jpeg.summary.cache_bytes < raw.summary.cache_bytes / 9
    Image.fromarray(raw.splits["train"].fields["image"].pixels[0]).save(
        file := io.BytesIO(), "JPEG", quality=90
    )
    assert (
        np.abs(
            jpeg.splits["train"].fields["image"].pixels[0] - np.asarray(Image.open(file), int)
        ).mean()
        < 1
    )


def test_jpeg_takes_one_pixel_and_names_what_is_too_long_or_broken(load, tmp_path):
    root = write_dataset(tmp_path / "pets", [("train", 3)])
    write_image(root / "train/cat/dot.png", np.full((1, 1, 3), 90, np.uint8))
    write_image(root / "train/cat/line.png", np.zeros((1, 66_000, 3), np.uint8))
    (root / "train/dog/empty.jpg").touch()
    with pytest.raises(UserError, match=r"(?s)line\.png.*a side above 65,500.*empty\.jpg"):
        load(root, JPEG)
    data = load(root, JPEG, "data.on_error=skip", "data.val_share=0")
    assert sum(len(batch["image"]) for batch in data.train_dataloader()) == 10


@pytest.mark.slow
def test_a_checkpoint_predicts_with_the_store_format_that_it_was_trained_with(pets):
    run = ["data=image_folder", f"data.root={pets}", *TINY_RUN, "trainer.max_epochs=1"]
    trained = stoker.run(*run, JPEG, "run_dir=run")["metrics"]["test_loss"]
    scored = stoker.run("task=eval", "checkpoint=run", f"input={pets / 'test'}")
    assert [*scored["metrics"].values()].count(pytest.approx(trained, abs=1e-6)) == 1

    as_jpeg = predict("run", pets / "test")
    checkpoint = torch.load(path := "run/checkpoints/best.ckpt")
    assert checkpoint["run"]["preprocessing"].pop("store_format") == "jpeg"
    torch.save(checkpoint, path)
    assert predict("run", pets / "test") != as_jpeg


@pytest.mark.parametrize(
    ("settings", "warns"),
    [({}, True), ({"store_format": "jpeg"}, False), ({"cache": "none"}, False)],
)
def test_a_raw_cache_beyond_the_ram_gets_a_warning(pets, monkeypatch, caplog, settings, warns):
    small = replace(detect_host(), available_ram=20_000)
    monkeypatch.setattr("stoker.loading.run_loader.detect_host", lambda kind: small)
    monkeypatch.setattr(stoker.core.console.log, "propagate", True)
    for _ in ("cold", "warm"):
        caplog.clear()
        stoker.image_loader(pets, image_size=16, batch_size=1, **settings).close()
        assert ("data.store_format=jpeg" in caplog.text) == warns


@pytest.mark.parametrize(
    "overrides",
    [
        ["augment=cifar"],
        ["augment=cifar", "augment.train.padding=0", "sampler=weighted"],
        ["augment=cifar", "augment.train.padding=20", "augment.color_jitter=0.4"],
        ["augment=none", "+augment.val.flip=0.5"],
        ["augment=on_device", "data.image_size=70"],
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_device_makes_the_same_batches(load, pets, overrides):
    held, usual = load(pets, *overrides, "data.cache=device"), load(pets, *overrides)
    assert held.summary.cache == "device" and not held.loaders.settings.num_workers
    ours, theirs = batches(held), batches(usual)
    assert same_batches(ours, theirs)
    assert same_batches(*([held.prepare_batch(b, True) for b in own] for own in (ours, theirs)))


def test_within_an_epoch_the_device_needs_nothing_from_the_host(load, pets, monkeypatch):
    epoch = iter(load(pets, "augment=cifar", "data.cache=device").train_dataloader())
    next(epoch)
    for name in ("numpy.random.default_rng", "torch.from_numpy", "torch.Tensor.to"):
        monkeypatch.setattr(name, None)
    assert len(list(epoch)) == 4


def test_the_device_says_why_it_cannot_and_the_run_goes_on(load, pets, capsys, monkeypatch):
    assert load(pets, "augment=imagenet", "data.cache=device").summary.cache == "disk"
    assert "same pixels as RandomResizedCrop. Pass augment=cifar" in capsys.readouterr().err
    small = replace(detect_host(), available_ram=50_000)
    monkeypatch.setattr("stoker.runs.build.detect_host", lambda kind: small)
    assert load(pets, "augment=cifar", "data.cache=device").summary.cache == "disk"
    assert "the data would take 67 kB there, but the limit is 40 kB" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_on_the_device_resumes_exactly_and_passes_the_doctor(pets):
    command = ["data=image_folder", f"data.root={pets}", *TINY_RUN, "augment=cifar"]
    assert_resumes_exactly([*command, "data.cache=device"], [2, 4])
    stoker.run(*command, "trainer.max_epochs=2", "run_dir=usual")
    assert same_weights("usual", "whole")
    assert not failed(doctor(*command, "data.cache=device"))


@pytest.fixture
def interrupted(load, tmp_path, monkeypatch):
    """Starts to cache 600 images, stops at the 400th, and then notes which are read."""
    root, read, rows = tmp_path / "many", Files.read, []
    for number in range(600):
        write_image(root / f"{number // 300}/{number:03}.bmp", smooth(9, 9 + number % 2, number))

    def until_400(self, row, *others):
        if row == 400:
            raise KeyboardInterrupt
        return read(self, row, *others)

    def interrupt(*overrides):
        monkeypatch.setattr(entries, "SAVE_EVERY_S", 0)
        monkeypatch.setattr("os.fsync", lambda file: None)
        monkeypatch.setattr(Files, "read", until_400)
        with pytest.raises(KeyboardInterrupt):
            load(root, *overrides)
        monkeypatch.setattr(Files, "read", lambda *given: rows.append(given[1]) or read(*given))
        [draft] = Path(tmp_path, "cache").glob("*.draft")
        return root, draft, rows

    return interrupt


@pytest.mark.parametrize("form", ["data.store_format=raw", JPEG])
@pytest.mark.slow
def test_an_interrupted_build_goes_on_from_where_it_stopped(load, interrupted, form):
    root, draft, rows = interrupted(form)
    for name in ("values.bin", "progress.bin"):  # A kill leaves part of a row.
        with open(draft / name, "ab") as file:
            file.write(b"odd")
    data = load(root, form)
    assert set(range(256, 600)) <= set(rows) and sum(row < 256 for row in rows) < 20
    assert same_batches(batches(data), batches(load(root, form, "data.cache=none")))
    assert not draft.exists()


@pytest.mark.parametrize("change", ["short", "lost", "swapped"])
@pytest.mark.slow
def test_a_draft_that_no_longer_holds_is_not_built_on(load, interrupted, change, no_change_times):
    root, draft, rows = interrupted()
    if change == "short":
        (draft / "values.bin").write_bytes(b"odd")
    elif change == "lost":
        (draft / "progress.bin").write_bytes(b"{")
    else:
        pair = [root / "0/000.bmp", root / "0/002.bmp"]
        stats = [path.stat() for path in pair]
        swap(*pair)
        for path, stat in zip(pair, stats, strict=True):
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    data = load(root)
    assert set(rows) == set(range(600))
    assert same_batches(batches(data), batches(load(root, "data.cache=none")))
