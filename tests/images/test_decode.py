import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from stoker import UserError
from stoker.images import decode as decoding
from stoker.images.decode import Unreadable, decode

from fixtures import noise
from image_fixtures import labels_by_file, smooth, write_dataset, write_image, write_tree

PHOTO = smooth(48, 64)


def read(path, store_size=None):
    pixels = decode(str(path), store_size, 120)
    assert pixels.dtype == np.uint8
    return pixels


def distance(left, right):
    assert left.shape == right.shape
    return np.abs(left.astype(float) - right).mean()


@pytest.mark.parametrize(
    "suffix",
    ["jpg", "JPG", "jfif", "png", "webp", "bmp", "tif", "ppm", "gif", "avif", "jp2", "tga"],
)
def test_common_formats(tmp_path, suffix):
    assert distance(read(write_image(tmp_path / f"猫 é.{suffix}", PHOTO)), PHOTO) < 8


def test_heic(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.fromarray(PHOTO)).save(tmp_path / "IMG_1.HEIC", quality=95)
    assert distance(read(tmp_path / "IMG_1.HEIC"), PHOTO) < 5


def test_the_contents_count_and_not_the_suffix(tmp_path):
    assert np.array_equal(read(write_image(tmp_path / "a.jpg", PHOTO, format="PNG")), PHOTO)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("1", "png"), ("LA", "png"), ("P", "png"), ("CMYK", "jpg"), ("CMYK", "tif")],
)
def test_other_colour_modes_become_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(PHOTO).convert(mode)
    image.save(tmp_path / f"a.{suffix}", quality=95) if suffix == "jpg" else image.save(
        tmp_path / f"a.{suffix}"
    )
    assert distance(read(tmp_path / f"a.{suffix}"), np.asarray(image.convert("RGB"))) < 3


def test_transparency_is_shown_on_white(tmp_path):
    rgba = np.array([[[0, 0, 0, 0], [255, 0, 0, 255], [0, 0, 0, 128]]], np.uint8)
    assert read(write_image(tmp_path / "a.png", rgba)).tolist() == [
        [[255, 255, 255], [255, 0, 0], [127, 127, 127]]
    ]
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 0, 0, 255])
    for name in ("b.png", "b.gif"):
        palette.save(tmp_path / name, transparency=0)
        assert read(tmp_path / name).tolist() == [[[255, 255, 255], [0, 0, 255]]]


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "colour.png", "colour.tif"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    expected = PHOTO if "colour" in name else PHOTO[..., [0, 0, 0]]
    deep = (PHOTO[..., ::-1] if "colour" in name else PHOTO[..., 0]).astype(np.uint16) * 257
    (tmp_path / name).write_bytes(cv2.imencode(name, deep)[1].tobytes())
    assert np.array_equal(read(tmp_path / name), expected)


def test_floats_are_scaled_or_refused(tmp_path):
    values = np.array([[0, 0.2, 1]], np.float32)
    assert read(write_image(tmp_path / "a.tif", values))[0, :, 0].tolist() == [0, 51, 255]
    with pytest.raises(Unreadable, match="from 0 to 900"):
        read(write_image(tmp_path / "b.tif", values * 900))


def write_turned(path, orientation, pixels=PHOTO):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return write_image(path, pixels, exif=exif)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    expected = ImageOps.exif_transpose(Image.open(write_turned(tmp_path / "a.png", orientation)))
    path = write_turned(tmp_path / f"b.{suffix}", orientation)
    assert distance(read(path), np.asarray(expected)) < 8
    assert distance(read(path, 24), np.asarray(expected.reduce(2))) < 9


@pytest.mark.parametrize("cache", ["disk", "none"])
@pytest.mark.parametrize("augment", ["imagenet", "albumentations", "torchvision"])
def test_photos_are_upright_in_every_path(load, tmp_path, cache, augment):
    root = write_tree(tmp_path / "photos", "train/a/1.png", "train/b/1.png")
    for orientation, turns in {1: 0, 3: 2, 6: 1, 8: 3}.items():
        write_turned(root / f"test/a/{orientation}.png", orientation, np.rot90(PHOTO, turns))
    datamodule = load(root, f"data.cache={cache}", f"augment={augment}", "loader=single")
    images = next(iter(datamodule.test_dataloader()))["image"].float()
    assert (images - images[0]).abs().max() <= 2


def test_damaged_exif_does_not_lose_the_photo(tmp_path):
    path = write_image(tmp_path / "a.jpg", PHOTO, exif=b"Exif\0\0not a TIFF header")
    assert distance(read(path), PHOTO) < 8


def test_photos_are_reduced_without_aliasing_and_never_enlarged(tmp_path):
    path = write_image(tmp_path / "a.png", noise(400, 600))
    assert read(path, 40).shape == (40, 60, 3)
    assert read(path, 40).std() < 10  # Point sampling would keep the noise's deviation of 74.
    assert read(path, 500).shape == (400, 600, 3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "gif", "tif", "avif"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_cut_off_anywhere_is_refused(tmp_path, suffix):
    path = write_image(tmp_path / f"a.{suffix}", noise(64, 64))
    whole = path.read_bytes()
    for length in range(0, int(len(whole) * 0.95), len(whole) // 40):
        path.write_bytes(whole[:length])
        with pytest.raises(Unreadable):
            read(path, 16)


def test_a_huge_image_is_refused_from_its_header(load, tmp_path):
    root = write_tree(tmp_path / "maps", "a/1.png", "b/1.png")
    data = bytearray((root / "a/1.png").read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 30_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (root / "a/huge.png").write_bytes(data)
    with pytest.raises(UserError, match=r"huge\.png: 20,000 x 30,000 .*data\.max_megapixels=120"):
        load(root)


@pytest.fixture
def damaged(tmp_path):
    root = write_dataset(tmp_path / "pets", [("train", 4), ("test", 2)])
    photo = write_image(root / "train/cat/0.jpg", noise(64, 64))
    photo.write_bytes(photo.read_bytes()[:1500])
    (root / "train/dog/1.png").write_bytes(b"")
    (root / "test/dog/0.jpg").write_bytes(b"<html>404</html>")
    (root / "train/bird/raw.NEF").write_bytes(b"II*\0")
    return root


@pytest.mark.parametrize(
    "way",
    [("data.cache=disk",), ("data.cache=none",), ("data.cache=none", "loader.engine=processes")],
)
def test_every_unreadable_file_is_listed_with_its_cause(load, damaged, way):
    for _ in ("cold", "warm"):
        with pytest.raises(UserError) as raised:
            list(load(damaged, "data.val_share=0", *way).train_dataloader())
        message = str(raised.value).replace("\\", "/")
        assert "cat/0.jpg: the file ends early" in message
        assert "dog/1.png: the file is empty" in message
        assert "test/dog/0.jpg: it is not an image" in message
        assert "raw.NEF: .nef files are not supported" in message
        assert "data.on_error=skip" in message
        assert "Traceback" not in message


@pytest.mark.parametrize("cache", ["disk", "memory", "none"])
def test_skipped_files_are_counted_listed_and_never_replaced(load, damaged, cache, capsys):
    datamodule = load(damaged, "data.on_error=skip", f"data.cache={cache}", "data.val_share=0")
    assert datamodule.summary.counts == {"train": 10, "val": 0, "test": 5}
    assert datamodule.summary.skipped == 4
    assert capsys.readouterr().err.count(str(damaged)) == 4
    for batch in datamodule.train_dataloader():  # Each class has a colour of its own.
        assert torch.equal(batch["image"].float().mean(dim=(2, 3)).argmax(dim=1), batch["label"])


def test_skipping_a_whole_class_is_an_error(load, tmp_path):
    root = write_tree(tmp_path / "pets", "cat/1.png", "dog/2.png", "eel/3.png")
    (root / "eel/3.png").write_bytes(b"")
    with pytest.raises(UserError, match="No readable training image is left for eel"):
        load(root, "data.on_error=skip")
    write_image(root / "eel/3.png")
    assert labels_by_file(load(root)) == {"1.png": "cat", "2.png": "dog", "3.png": "eel"}


@given(
    shape=st.tuples(st.integers(8, 200), st.integers(8, 200)),
    store_size=st.sampled_from([None, 1, 9, 24, 60]),
    mode=st.sampled_from(["RGB", "L"]),
    subsampling=st.integers(0, 2),
    progressive=st.booleans(),
    orientation=st.integers(0, 8),
)
def test_the_quick_way_for_jpegs_gives_pillows_pixels(
    shape, store_size, mode, orientation, subsampling, progressive
):
    file, exif = io.BytesIO(), Image.Exif()
    exif.update({0x0112: orientation} if orientation else {})
    Image.fromarray(noise(*shape)).convert(mode).save(
        file, "JPEG", exif=exif or b"", subsampling=subsampling, progressive=progressive
    )
    by_pillow = decoding._pixels(Image.open(file), store_size, decoding.AS_VIEWED)
    assert np.array_equal(decoding._plain_jpeg(file.getvalue(), store_size, 120), by_pillow)


def test_a_jpeg_with_411_sampling_turned_on_its_side_gives_pillows_pixels(tmp_path):
    """4:4:1 has the same blocks as 4:1:1, so its file is one with the header's axes swapped."""
    sampling = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411]
    data = bytearray(cv2.imencode(".jpg", smooth(64, 64), sampling)[1])
    luma = data.index(b"\xff\xc0") + 11
    assert data[luma] == 0x41
    data[luma] = 0x14
    (tmp_path / "a.jpg").write_bytes(data)
    assert np.array_equal(read(tmp_path / "a.jpg"), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_our_limit_on_size_decides_and_pillows_stays_on_for_others(tmp_path, monkeypatch, suffix):
    assert Image.MAX_IMAGE_PIXELS is not None
    path = write_turned(tmp_path / f"a.{suffix}", 3)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read(path).shape == PHOTO.shape and decoding.is_image(str(path.rename(tmp_path / "a")))
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / "a")
