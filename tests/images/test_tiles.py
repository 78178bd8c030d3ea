"""The JPEG cache's tiles, against decoding whole images."""

import io

import numpy as np
import pytest
import simplejpeg
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import stoker
from stoker import UserError
from stoker.images import tiles
from stoker.images.compiled.calls import ImagePointers, Output
from stoker.images.rules import COPY

from fixtures import noise
from image_fixtures import beside_a_closed_page, smooth, write_image

sides = st.one_of(st.integers(1, 70), st.sampled_from([15, 16, 17, 1100]))


@st.composite
def samples(draw):
    """An image, which may be grey, and a box on it."""
    height = draw(sides)
    width = draw(sides if height < 1100 else st.integers(1, 20))
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    box = [top, left, draw(st.integers(1, height)), draw(st.integers(1, width))]
    image = noise(height, width, top)
    return image[..., [0, 0, 0]].copy() if draw(st.booleans()) else image, box


def found(stored):
    table = np.array([(one.ctypes.data, len(one), 1) for one in stored], np.int64)
    return tiles.Tiled.among(ImagePointers(table, stored))


def decoded(image, **options):
    """From an ordinary JPEG with no markers, as an exported model's script makes it."""
    Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=90, subsampling="4:2:0")
    return simplejpeg.decode_jpeg(file.getvalue(), **options)


def decoded_boxes(tiled, boxes):
    return COPY.draw(tiled.decode_tiles(np.array(boxes, np.int64)), 0).each(Output())


def assert_crops_as_from_whole_images(drawn):
    tiled = found([beside_a_closed_page(tiles.tiled(image), True) for image, _ in drawn])
    parts = decoded_boxes(tiled, [box for _, box in drawn])
    for part, (image, (top, left, rows, columns)) in zip(parts, drawn, strict=True):
        whole = decoded(image, fastupsample=True)
        assert np.array_equal(part, whole[top : top + rows, left : left + columns])
    return tiled


@given(st.lists(samples(), min_size=1, max_size=5))
@example([(noise(1, 1), [0, 0, 1, 1])])
def test_no_pixel_depends_on_the_rest_of_its_batch(drawn):
    tiled = assert_crops_as_from_whole_images(drawn)
    for place, (image, _) in enumerate(drawn):
        assert np.array_equal(tiled.whole(place), decoded(image))


def test_a_batch_may_take_several_sheets(monkeypatch):
    monkeypatch.setattr(tiles, "_SHEET_TILES", 128)
    assert_crops_as_from_whole_images([(noise(99, 200, n), [n, 0, 90, 200]) for n in range(5)])


@pytest.mark.slow
def test_a_batch_may_have_more_tiles_than_a_jpeg_holds():
    image = np.tile(smooth(100, 100), (11, 655, 1))
    assert_crops_as_from_whole_images([(image, [3, 0, 1090, 65_500])])


@given(st.integers(0, 10**6), st.integers(0, 255), st.integers(0, 3))
def test_damaged_bytes_are_never_read_past_and_spoil_no_other_image(place, value, cut):
    images = [noise(40, 50, n) for n in range(3)]
    stored = [tiles.tiled(image) for image in images]
    stored[1][place % (30 if place % 2 else len(stored[1]))] = value
    stored[1] = beside_a_closed_page(stored[1][: len(stored[1]) - (cut == 3)], True)
    try:
        batch = decoded_boxes(found(stored), [[0, 0, 40, 50]] * 3)
    except tiles.Damaged as damage:
        assert damage.args == (1,)
    else:
        assert all(np.array_equal(batch[n], decoded(images[n], fastupsample=True)) for n in (0, 2))


@pytest.mark.parametrize("at", [4, -20])
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_damaged_cache_names_the_image_and_what_to_delete(tmp_path, at, split):
    for number in range(4):
        place = f"{'train' if number < 2 else 'test'}/{'ab'[number % 2]}/{number % 2}.png"
        write_image(tmp_path / "photos" / place, noise(32, 32, number))
    options = {"image_size": 32, "val_share": 0, "augment": "cifar", "store_format": "jpeg"}
    with stoker.image_loader(tmp_path / "photos", split, num_workers=0, **options) as loader:
        image = loader.data[split].fields["image"]
        entry = image.pixels.entry
        with open(entry.folder / "values.bin", "r+b") as file:
            file.seek(entry.offsets[1 + (at < 0)] + at)
            file.write(b"\xff\xd9")
        with pytest.raises(UserError, match=rf"1\.png is damaged. Delete .*{entry.folder.name}"):
            list(loader)
