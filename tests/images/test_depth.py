"""No image is flattened, blended or cut short in silence."""

import cv2
import numpy as np
import pytest
from PIL import Image

import stoker
from stoker import UserError

from fixtures import checkpoint, datamodule, doctor, exported, noise, predict, script_answers
from image_fixtures import TINY_RUN, write_image

STEPS = np.arange(256).reshape(16, 16)
AS_STORED = ("augment=none", "sampler=sequential", "data.val_share=0")


def write_deep(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), values)
    return path


def first_image(data, split="train"):
    return next(iter(data.dataloader(split)))["image"][0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "dtype", "low", "step", "bands"),
    [
        ("a.png", np.uint16, 1000, 4, 1),
        ("a.png", np.uint16, 0, 16, 3),
        ("a.tif", np.uint16, 0, 16, 3),
        ("a.tif", np.int32, -1024, 1000, 1),
        ("a.tif", np.float32, -3, 0.5, 1),
    ],
)
def test_deep_pixels_span_the_range_of_training(load, tmp_path, name, dtype, low, step, bands):
    expected = np.dstack([STEPS, STEPS.T, 255 - STEPS][:bands])
    for label, levels in enumerate([expected, expected // 2]):
        write_deep(tmp_path / f"d/{label}/{name}", (low + step * levels[..., ::-1]).astype(dtype))
    data = load(tmp_path / "d", *AS_STORED)
    assert data.splits.preprocessing["pixel_range"] == [low, low + 255 * step]
    assert np.allclose(first_image(data), expected, atol=0.01)


def test_other_splits_get_the_range_of_training_and_what_is_clipped_is_said(load, tmp_path, capsys):
    for name, scale in {"train/a": 4, "train/b": 2, "test/a": 8}.items():
        write_deep(tmp_path / f"d/{name}/1.png", (scale * STEPS).astype(np.uint16))
    assert np.allclose(
        (2 * STEPS.T).clip(0, 255), first_image(load(tmp_path / "d", *AS_STORED), "test").T
    )
    said = capsys.readouterr()
    assert "65,536 levels from 0 to 1020" in said.out and "1 images have values beyond" in said.err
    typed = load(tmp_path / "d", *AS_STORED, "data.pixel_range=[0,2040]")
    assert (first_image(typed, "test").T == STEPS.T).all() and not capsys.readouterr().err
    load(tmp_path / "d", *AS_STORED, "data.pixel_range=null")
    assert "3 of the 3 deep images keep fewer than 16 levels" in capsys.readouterr().err
    with pytest.raises(UserError, match="Give black first"):
        load(tmp_path / "d", "data.pixel_range=[9,1]")


@pytest.mark.slow
def test_a_checkpoint_and_its_export_scale_new_images_as_training_did(tmp_path):
    for number in range(16):
        values = 900 + 40 * (number % 2) + noise(16, 16, number)[..., 0].astype(np.uint16) // 8
        path = write_deep(tmp_path / f"d/{number % 2}/{number}.png", values)
    command = ("data=image_folder", f"data.root={tmp_path / 'd'}", *TINY_RUN)
    stoker.run(*command, "trainer.max_epochs=2", "run_dir=run")
    assert checkpoint("best")["run"]["preprocessing"]["pixel_range"] == [900, 971]
    outputs = stoker.load("run").outputs([values.astype(float), values, path, Image.open(path)])
    np.testing.assert_allclose(outputs, outputs[[0] * 4], atol=1e-6)
    assert float(predict("run", path)[0]["score"]) == pytest.approx(outputs[0].max(), abs=1e-5)
    exported("run")
    assert script_answers(path)[0]["score"] == pytest.approx(outputs[0].max(), abs=0.01)


def test_a_fourth_band_is_transparency_only_if_it_looks_like_it(load, tmp_path, capsys):
    def loaded(band, *overrides):
        for label in (0, 1):
            bands = np.dstack([noise(16, 16, label), band.astype(np.uint8)])
            write_image(tmp_path / f"d/{label}/1.tif", bands)
        return first_image(load(tmp_path / "d", *AS_STORED, *overrides)), capsys.readouterr()

    image, said = loaded(30 + STEPS // 2)
    assert np.allclose(image, np.dstack([noise(16, 16), 30 + STEPS // 2])) and not said.err
    image, said = loaded(30 + STEPS // 2, "data.channels=3")
    assert (image == noise(16, 16)).all() and "2 images have a band that is neither" in said.err
    image, said = loaded(255 * (STEPS >= 128))
    assert (image[:8] == 255).all() and (image[8:] == noise(16, 16)[8:]).all()
    assert "2 images are blended with white" in said.out and not said.err


@pytest.mark.parametrize("suffix", ["tif", "gif"])
def test_further_pages_are_said_to_be_left_out_on_every_run(load, tmp_path, capsys, suffix):
    for label in (0, 1):
        more = {"save_all": True, "append_images": [Image.fromarray(noise(16, 16, 9))]}
        write_image(tmp_path / f"d/{label}/1.{suffix}", noise(16, 16, label), **more)
    for _ in range(2):
        load(tmp_path / "d")
        assert "2 files have several pages or frames" in capsys.readouterr().err


@pytest.mark.slow
def test_the_doctor_shows_what_is_left_out_of_the_pixels(tmp_path):
    for number in range(8):
        write_image(
            tmp_path / f"d/{number % 2}/{number}.tif", noise(16, 64, number).reshape(16, 48, 4)
        )
    command = ("data=image_folder", f"data.root={tmp_path / 'd'}", *TINY_RUN, "loader=notebook")
    check = doctor(*command, "data.channels=3")["checks"]["pixels"]
    assert check["status"] == "warn" and "8 images have a band" in check["text"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int64])
def test_an_array_of_deep_images_is_scaled_as_files_are(dtype):
    images = np.stack([noise(16, 16, n) for n in range(4)])
    np.savez("a.npz", x=images.astype(dtype) * 16 + 7, y=[0, 1, 0, 1])
    data = datamodule("a.npz", "data=arrays", *AS_STORED[1:])
    assert (first_image(data) == images[0]).all()


def test_a_model_of_bytes_refuses_an_array_of_another_dtype():
    images = np.stack([noise(4, 4, n) for n in range(8)])
    np.savez("a.npz", x=images, y=np.arange(8) % 2)
    stoker.run(
        "data=arrays", "data.root=a.npz", "model.width=4", "trainer.max_epochs=1", "run_dir=r"
    )
    predictor = stoker.load("r")
    for dtype in ("int64", "float32"):
        with pytest.raises(
            UserError, match=f"trained on images of uint8, but the input is {dtype}"
        ):
            predictor.outputs(images.astype(dtype))
