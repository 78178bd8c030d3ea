"""A pretrained model's inputs, from files through the loader, against its own preprocessing."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import get_sample_data
from PIL import Image
from torchvision import models, transforms

import stoker
from stoker import UserError
from stoker.images import ModelCrop, ModelInputs

from crop_fixtures import cropped
from fixtures import noise, slow
from image_fixtures import write_image

PHOTO = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
PICTURES = [PHOTO.crop((0, 0, 512, 341)), PHOTO.crop((30, 0, 419, 600))]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for split in ("train", "test"):
        for name, picture in zip("ab", PICTURES, strict=True):
            write_image(root / split / name / "1.png", np.asarray(picture))
    return root


def difference(data, preprocess):
    """The worse picture's mean difference, in levels of 255."""
    [batch] = data.test_dataloader()
    ours = data.prepare_batch(batch, train=False)["image"]
    apart = (ours - torch.stack([preprocess(picture) for picture in PICTURES])).abs()
    return 255 * (apart * torch.tensor(data.inputs.std).view(3, 1, 1)).mean(dim=(1, 2, 3)).max()


def timm_transform(name, size):
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    return timm.data.create_transform(**config | {"input_size": (3, size, size)})


@pytest.mark.parametrize(
    ("name", "size", "augment"),
    [
        ("resnet18.a1_in1k", 224, "imagenet"),
        ("resnet18.a1_in1k", 160, "none"),
        slow("vit_base_patch16_384.augreg_in21k_ft_in1k", 384, "on_device"),  # It squashes.
        slow("volo_d4_448.sail_in1k", 448, "imagenet"),  # It pads.
    ],
)
def test_timm(load, photos, name, size, augment):
    given = ("model=timm", f"model.name={name}", f"data.image_size={size}", f"augment={augment}")
    assert (
        difference(load(photos, *given, "data.store_size=null"), timm_transform(name, size)) < 0.3
    )
    # Reduced to the stored size first, a picture is softer and may shift by half a pixel.
    assert difference(load(photos, *given), timm_transform(name, size)) < 6


def test_torchvision(load, photos):
    given = ("model=torchvision", "model.name=resnet50", "data.image_size=224")
    data = load(photos, *given, "data.store_size=null")
    assert difference(data, models.ResNet50_Weights.DEFAULT.transforms()) < 0.3


SQUARE = {"height": 64, "width": 64}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 72}, "crop_size": SQUARE, "resample": 2}),
        ("EfficientNet", {"size": SQUARE, "resample": 0, "image_std": [0.48, 0.47, 0.46]}),
        slow("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        slow("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.9}),
        slow("ViT", {"size": SQUARE, "do_normalize": False}),
    ],
)
def test_transformers(load, photos, tmp_path, family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path / "model")
    given = ("model=huggingface", f"model.name={tmp_path / 'model'}", "data.image_size=64")
    data = load(photos, *given, "data.store_size=null")
    assert difference(data, lambda p: processor(p, return_tensors="pt").pixel_values[0]) < 0.5


@pytest.mark.slow
def test_a_timm_model_through_transformers_trains_and_predicts_from_its_own_inputs(
    load, photos, tmp_path
):
    name, folder = "test_resnet.r160_in1k", tmp_path / "model"
    timm.models._hub.save_for_hf(timm.create_model(name), folder, safe_serialization=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("model_args", None)  # As on the hub; transformers passes the same arguments itself.
    (folder / "config.json").write_text(json.dumps(config))
    given = ("model=huggingface", f"model.name={folder}", "data.image_size=160")
    given += ("data.store_size=null",)
    assert difference(load(photos, *given), timm_transform(name, 160)) < 0.3
    stoker.run("data=image_folder", f"data.root={photos}", *given, "experiment=smoke", "run_dir=r")
    predictor = stoker.load("r")
    with torch.no_grad():
        expected = predictor.network(timm_transform(name, 160)(PICTURES[0])[None]).softmax(1)
    assert predictor.outputs([photos / "test/a/1.png"]) == pytest.approx(expected.numpy(), abs=1e-3)


def test_preprocessing_that_cannot_be_matched_is_refused(load, photos, tmp_path):
    transformers.PerceiverImageProcessor().save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=r"cannot match the preprocessing of model\.name=.*model"):
        load(photos, "model=huggingface", f"model.name={tmp_path / 'model'}")


def test_a_typed_share_wins_and_other_networks_keep_the_usual_crop(load, photos):
    assert load(photos, "model=timm").splits["train"].inputs.transform.share == 0.95
    assert (
        load(photos, "model=timm", "augment.val.share=0.5").splits["train"].inputs.transform.share
        == 0.5
    )
    assert (
        load(photos).splits["train"].inputs.transform.share == 0.875
        and load(photos, "augment=none").splits["train"].inputs.transform.share == 1
    )


@given(st.integers(1, 90), st.integers(1, 90), st.integers(4, 30), st.floats(0.5, 1.2))
def test_the_crop_equals_a_resize_and_a_centre_crop_for_any_shape(height, width, size, share):
    image, side = noise(height, width), int(size / share + 1e-6)
    expected = transforms.CenterCrop(size)(transforms.Resize(side)(Image.fromarray(image)))
    crop = ModelCrop(size).for_model(ModelInputs(crop_share=share))
    [got] = cropped(crop, [image])
    assert np.abs(got.astype(int) - expected).max() <= 2
