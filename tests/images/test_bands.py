"""Images of any depth and any number of channels reach the network whole."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataLoader, Samples, UserError, fields
from stoker.images import Augment, CenterCrop, ModelInputs, PadCrop, RandomResizedCrop, Resize
from stoker.images.torch_executor import run_each
from stoker.training.adapters import set_channels

from crop_fixtures import cropped, drawn
from fixtures import exported, predict, script_answers, slow
from image_fixtures import TINY_RUN, smooth, tiny_vit, write_image

AS_STORED = ("augment=none", "sampler=sequential", "data.val_share=0")
AS_SHARES = ModelInputs((0, 0, 0), (1, 1, 1))
GREY = {"photometric": "minisblack"}


def bands(seed, count=13, dtype=np.uint16):
    values = np.random.default_rng(seed).integers(0, 10_000, (16, 16, count))
    values[0, :2] = [[0], [10_000]]
    return values.astype(dtype)


def write_bands(path, values, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, **(options or GREY | {"planarconfig": "contig"}))


@pytest.mark.parametrize(
    ("count", "dtype", "is_chw", "options", "keys"),
    [
        (13, np.uint16, False, {}, ()),
        (2, np.float32, False, {}, ()),
        (3, np.float32, False, {"photometric": "rgb"}, ()),
        (4, np.uint16, False, {"photometric": "rgb", "extrasamples": [0]}, ()),
        (5, np.int16, True, GREY | {"planarconfig": "separate", "compression": "zlib"}, ()),
        (6, np.uint16, True, GREY, ("data.channels=6",)),  # Its pages are its bands.
    ],
)
def test_every_band_and_level_of_a_tiff_is_kept(load, count, dtype, is_chw, options, keys):
    for label in (0, 1):
        values = bands(label, count, dtype)
        write_bands(f"d/{label}/a.tif", values.transpose(2, 0, 1) if is_chw else values, **options)
    batch = next(iter(load(Path("d"), *AS_STORED, *keys).dataloader("train")))
    found = batch["image"][0].permute(1, 2, 0).numpy() * (10_000 / 255)
    assert np.array_equal(found.round(), bands(0, count))


def test_arrays_of_many_bands_work_in_either_layout():
    forms = [
        bands(0),
        bands(0).transpose(2, 0, 1),
        torch.tensor(bands(0, dtype=np.float32)).permute(2, 0, 1),
    ]
    samples = Samples(image=fields.Image(forms, 16, inputs=AS_SHARES, channels=13))
    [batch] = DataLoader(samples, 3)
    assert np.allclose(10_000 * batch["image"], bands(0).transpose(2, 0, 1), atol=0.2)


def test_too_few_bands_are_refused_and_too_many_are_said(load, capsys):
    for label, count in enumerate([5, 5, 2]):
        write_bands(f"d/{label}/a.tif", bands(label, count))
    with pytest.raises(UserError, match=r"2.a.tif: it has 2 bands, and data.channels is 5"):
        load(Path("d"))
    load(Path("d"), "data.channels=2")
    assert "up to 5, and the network is given the first 2" in " ".join(
        capsys.readouterr().err.split()
    )
    in_python = "augment.train.transforms=[{_target_: albumentations.CLAHE}]"
    for keys in (["data.store_format=jpeg"], ["augment=albumentations", in_python]):
        with pytest.raises(UserError, match=r"data\.channels=3"):
            load(Path("d"), "data.channels=2", *keys)


def test_a_stray_deep_image_leaves_the_others_on_the_compiled_path(load):
    for number in range(4):
        write_image(
            Path(f"d/{number % 2}/{number}.png"),
            bands(0, 1)[..., 0] if number == 3 else smooth(16, 16, number),
        )
    assert next(iter(load(Path("d"), *AS_STORED).dataloader("train")))["image"].dtype == torch.uint8


@given(
    st.sampled_from(
        [RandomResizedCrop(24, 0.5, (0.3, 1)), PadCrop(24, 0.5), CenterCrop(24), Resize(24)]
    ),
    st.integers(0, 1000),
)
def test_deep_images_are_cropped_as_bytes_are(crop, seed):
    images = [smooth(20, 24, seed), smooth(24, 18, seed + 1)]
    steps = drawn(crop, images, seed).steps
    deep = torch.stack(run_each([257 * image.astype(np.uint16) for image in images], steps, 3))
    assert np.abs(deep.permute(0, 2, 3, 1).numpy() - cropped(crop, images, seed)).max() <= 2


def test_a_mask_follows_a_deep_image():
    mask = np.arange(4).reshape(2, 2).repeat(8, 0).repeat(8, 1)
    image = fields.Image([np.dstack([1000.0 * mask] * 5)], 16, inputs=AS_SHARES, channels=5)
    crop = PadCrop(16, flip=1)
    [batch] = DataLoader(
        Samples(image=image, mask=fields.Mask([mask])), 1, augment=Augment(crop, crop)
    )
    assert torch.equal((3 * batch["image"][:, 4]).round().long(), batch["mask"] % 255)


@pytest.mark.parametrize("channels", [1, 4, 13])
def test_a_widened_network_gives_for_grey_what_it_did(channels):
    network, grey = torch.nn.Conv2d(3, 4, 3), torch.rand(1, 1, 5, 5)
    before = network(grey.expand(-1, 3, -1, -1))
    set_channels(network, channels)
    torch.testing.assert_close(network(grey.expand(-1, channels, -1, -1)), before)


@pytest.mark.parametrize(
    "model",
    [
        slow(()),
        slow(("model=airbench",)),
        slow(
            (
                "model=timm",
                "model.name=test_resnet",
                "model.pretrained=false",
                "trainer.precision=32",
            )
        ),
        slow(("model=huggingface", "model.name=vit")),
    ],
)
def test_a_network_trains_on_13_bands_and_its_checkpoint_suffices(model):
    for number in range(16):
        values = bands(number) // 2
        values[..., 11] += np.uint16(5000 * (number % 2))
        write_bands(path := f"d/{number % 2}/{number}.tif", values)
    tiny_vit("vit")
    small = [key for key in TINY_RUN if not (model and key.startswith("model"))]
    stoker.run(
        "data=image_folder", "data.root=d", *small, *model, "trainer.max_epochs=2", "run_dir=run"
    )
    outputs = stoker.load("run").outputs([path, values])
    np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-6)
    assert float(predict("run", path)[0]["score"]) == pytest.approx(outputs.max(), abs=1e-5)
    assert exported("run", *["task.format=safetensors"] * bool(model))["largest_difference"] < 0.01
    if not model:
        assert script_answers(path)[0]["score"] == pytest.approx(outputs.max(), abs=0.01)
