"""TIFF files keep their values, whatever their type, and each band gets its own range."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import stoker
from stoker.images import ModelInputs

from fixtures import exported, script_answers

RAMP = np.linspace(0, 1, 16 * 16).reshape(16, 16)
UNSCALED = ModelInputs(mean=(0, 0, 0), std=(1, 1, 1))


def loaded(*paths, **options):
    """Return the images as NHWC, from 0 for black to 1 for white."""
    field = stoker.fields.Image(paths, 16, inputs=UNSCALED, **options)
    [batch] = stoker.DataLoader(stoker.Samples(image=field), len(paths))
    return batch["image"].permute(0, 2, 3, 1).numpy()


def saved(values, name="a.tif", no_data=None, **options):
    tags = [] if no_data is None else [(42113, "s", 0, no_data, True)]
    if values.ndim == 3:
        options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(name, values, extratags=tags + options.pop("extratags", []), **options)
    return name


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ((RAMP * 3000 - 1000).astype("i2"), {"byteorder": ">", "compression": "zlib"}),
        (np.rint(RAMP * 255 - 128).astype("i1"), {}),
        ((RAMP * 4e9).astype("u4"), {}),
        (RAMP, {}),
        ((60000 - RAMP * 60000).astype("u2"), {"photometric": "miniswhite"}),
        ((RAMP[::-1].T * 9000).astype("u2"), {"extratags": [(274, "H", 1, 7, True)]}),
    ],
)
def test_one_band_keeps_its_values(values, options):
    expected = RAMP[:, ::-1] if "extratags" in options else RAMP
    path = saved(values, **options)
    assert loaded(path)[0, ..., 0] == pytest.approx(expected, abs=1e-3)
    # Among 8-bit images, the same file is read as bytes.
    Image.new("RGB", (16, 16)).save("plain.png")
    assert loaded(path, "plain.png")[0, ..., 0] == pytest.approx(expected, abs=3e-3)


def test_a_compression_that_only_pillow_has_needs_no_extra():
    Image.fromarray((RAMP * 9000).astype("u2")).save("a.tif", compression="tiff_lzw")
    assert loaded("a.tif")[0, ..., 0] == pytest.approx(RAMP, abs=1e-3)


@pytest.mark.parametrize(
    ("dtype", "missing", "tag"),
    [("f4", np.finfo("f4").min, "-3.402823e+38"), ("f4", np.nan, "nan"), ("i2", -9999, "-9999")],
)
@pytest.mark.parametrize("bands", [1, 2])
def test_missing_pixels_are_black_and_stay_out_of_the_range(dtype, missing, tag, bands):
    heights = np.dstack([200 + 7000 * RAMP] * bands).astype(dtype).squeeze()
    heights[8, 8] = missing
    empty = saved(np.full_like(heights, missing), "empty.tif", tag)
    expected = np.where(np.arange(256).reshape(16, 16) == 8 * 17, 0, RAMP)
    tile, nothing = loaded(saved(heights, no_data=tag), empty, channels=bands)
    assert tile[..., -1] == pytest.approx(expected, abs=1e-3) and not nothing.any()


def test_each_band_has_its_own_range_and_rgb_has_one():
    bands = np.dstack([RAMP * top for top in (8000, 4000, 2000, 1)]).astype("f4")
    assert loaded(saved(bands), channels=4).max(axis=(0, 1, 2)) == pytest.approx([1, 1, 1, 1])
    colours = saved(bands, "rgb.tif", photometric="rgb", extrasamples=[0])
    highest = loaded(colours, channels=4).max(axis=(0, 1, 2))
    assert highest == pytest.approx([1, 0.5, 0.25, 1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tops", [(100,), (8000, 4000, 2000, 1)])
def test_an_export_reads_tiffs_as_training_did(tops):
    rng = np.random.default_rng(0)
    for number in range(12):
        tile = (rng.random((16, 16, len(tops))) * tops - 0.5).astype("f8").squeeze()
        tile[:4] = -9999
        path = saved(tile, f"tiles/{number % 2}/{number}.tif", "-9999")
    small = ("data.image_size=16", "model=cifar_resnet", "model.width=4", "trainer.max_epochs=1")
    stoker.run("data=image_folder", "data.root=tiles", *small, "run_dir=run")
    exported("run")
    [answer] = script_answers(path)
    assert answer["score"] == pytest.approx(stoker.load("run")(path).scores[0], abs=1e-3)
