"""A trained model on images that are given in Python, and as an export."""

import io
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import stoker
from stoker import UserError

from fixtures import exported, predict, script_answers, slow, table, write
from image_fixtures import TINY_RUN, smooth, tiny_vit, write_image

SHORT = ("data=image_folder", "trainer.max_epochs=1", "loader=single")


@pytest.fixture(scope="module")
def run(pets, tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    places = (f"run_dir={home / 'run'}", f"data.cache_dir={home / 'cache'}")
    stoker.run(*SHORT, f"data.root={pets}", *TINY_RUN, *places)
    return home / "run"


def awkward_files():
    exif = Image.Exif()
    exif[274] = 6
    clear = np.dstack([smooth(30, 41), smooth(30, 41, 1)[..., 0]])
    return [
        write_image(Path("large.jpg"), smooth(300, 401)),
        write_image(Path("turned.jpg"), smooth(25, 34), exif=exif),
        write_image(Path("clear.png"), clear),
        write_image(Path("grey.png"), smooth(19, 17)[..., 0]),
        write_image(Path("deep.png"), smooth(12, 12)[..., 0].astype(np.uint16) * 257),
    ]


@pytest.mark.slow
def test_every_form_of_an_image_gives_what_its_file_does(run):
    predictor, paths = stoker.load(run), awkward_files()
    expected = predictor.outputs(paths)
    for form in (Path.read_bytes, Image.open, lambda path: io.BytesIO(path.read_bytes())):
        assert np.array_equal(predictor.outputs([form(path) for path in paths]), expected)
    for path in paths[1:]:
        alone, image = predictor.outputs(path), Image.open(path).copy()
        upright = np.array(ImageOps.exif_transpose(image))
        forms = [upright, upright / np.iinfo(upright.dtype).max]
        if upright.ndim == 3:
            forms.append(torch.from_numpy(upright).permute(2, 0, 1))
        rounding = 1e-3 * ("turned" in path.name)  # A file is reduced first, and turned after.
        assert np.array_equal(predictor.outputs(image), alone)
        for form in forms:
            np.testing.assert_allclose(
                predictor.outputs(form), alone, 0, rounding, err_msg=path.name
            )
    assert predictor(paths).labels == [predict(run, path)[0]["label"] for path in paths]
    opened = Image.open(paths[0])
    assert len(predictor(opened).labels) == 1 and np.array(opened).shape == (300, 401, 3)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (b"text", "Input 0 cannot be read: it is not an image"),
        (torch.randn(3, 8, 8), "have not been normalised"),
        (np.zeros((8, 8, 8), np.uint8), "its shape"),
        ([7], "give a path, bytes"),
    ],
)
def test_what_is_no_image_is_refused(run, item, message):
    with pytest.raises(UserError, match=message):
        stoker.load(run)(item)


def test_several_threads_get_their_own_answers(run):
    predictor = stoker.load(run, "loader.batch_size=2")
    uploads = [[smooth(20 + n, 30, n)] * (1 + n % 3) for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(predictor.outputs, uploads))
    assert all(map(np.array_equal, together, map(predictor.outputs, uploads)))


def test_a_submission_finds_its_images_by_id(run, pets):
    for name in ("bird", "dog"):
        write(Path(f"../contest/test/{name}.png"), "").write_bytes(
            (pets / f"test/{name}/1.png").read_bytes()
        )
    like = write(Path("../contest/sample_submission.csv"), "id,kind\ndog,cat\nbird,cat\n")
    result = stoker.run("task=predict", f"checkpoint={run}", f"task.like={like}")
    expected = stoker.load(run)([like.parent / f"test/{name}.png" for name in ("dog", "bird")])
    assert [row["kind"] for row in table(result["submission"])] == expected.labels
    assert [row["id"] for row in table(result["submission"])] == ["dog", "bird"]


TIMM = ("model=timm", "model.pretrained=false", "model.name=test_vit", "data.image_size=32")


@pytest.mark.parametrize(
    "overrides",
    [
        TINY_RUN,
        slow((*TINY_RUN, "augment=imagenet", "data.store_size=40", "data.store_format=jpeg")),
        slow((*TINY_RUN, "augment=torchvision")),
        slow(TIMM),
    ],
    ids=str,
)
def test_the_exported_preprocessing_gives_the_same_pixels(pets, overrides):
    stoker.run(*SHORT, f"data.root={pets}", *overrides, "run_dir=r")
    exported("r", "task.format=safetensors")
    predictor, paths = stoker.load("r"), awkward_files()
    [batch] = predictor.batches_of(paths)
    ours = predictor.reader().prepare_batch(batch, False)["image"].numpy()
    gaps = np.abs(runpy.run_path("out/preprocess.py")["batch"](paths)["image"] - ours)
    assert (gaps.mean(axis=(1, 2, 3)) < 0.02).all()  # About one level of 255.


def test_a_crop_that_the_script_cannot_repeat_is_refused(pets):
    flip = "{_target_: torchvision.transforms.v2.RandomInvert, p: 1}"
    crop = "{_target_: torchvision.transforms.v2.CenterCrop, size: 16}"
    own = ("augment=torchvision", f"augment.val.transforms=[{flip}, {crop}]", "run_dir=r")
    stoker.run(*SHORT, f"data.root={pets}", *TINY_RUN, *own)
    with pytest.raises(UserError, match=r"cannot repeat the run's augment\.val"):
        exported("r", "task.format=safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cifar_resnet", "airbench", "timm", "torchvision", "hub"])
def test_each_family_predicts_from_raw_files_in_onnx_runtime(pets, family):
    untrained = ("model.pretrained=false", "data.image_size=32")
    overrides = {
        "cifar_resnet": TINY_RUN,
        "airbench": ("model=airbench", "model.width=4", "data.image_size=16", "tta=flip"),
        "timm": TIMM,
        "torchvision": ("model=torchvision", "model.name=squeezenet1_1", *untrained),
    }.get(family) or ("model=huggingface", f"model.name={tiny_vit('vit')}", "data.image_size=16")
    stoker.run(*SHORT, f"data.root={pets}", *overrides, "run_dir=r")
    assert exported("r")["largest_difference"] < 0.02
    paths = sorted(pets.glob("test/*/0.jpg"))
    scores = [answer["score"] for answer in script_answers(*paths)]
    assert scores == pytest.approx(stoker.load("r")(paths).scores, abs=0.02)
    if family == "hub":
        from transformers import pipeline

        [best, *_] = pipeline("image-classification", "out/huggingface")(str(paths[0]))
        [label], [score] = stoker.load("r")(paths[0])
        assert (best["label"], best["score"]) == (label, pytest.approx(score, abs=0.02))
