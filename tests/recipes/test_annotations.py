"""Boxes and masks are read as the tools that wrote them meant them."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

import stoker
from stoker import UserError, fields
from stoker.images import Augment, Resize

from fixtures import datamodule, noise, write
from image_fixtures import write_image

TINY = ("model.name=test_resnet", "model.pretrained=false", "model.width=32", "data.image_size=64")
SEGMENT, DETECT = ("experiment=segmentation", *TINY), ("experiment=detection", *TINY)
WHOLE = Augment(Resize(64), Resize(64))


def whole_batch(images, **others):
    samples = stoker.Samples(image=fields.Image(images, 64, WHOLE), **others)
    return next(iter(stoker.DataLoader(samples, len(images))))


def turned_photo(orientation):
    """A photo whose upright form is 128 x 64, with a white patch at [16, 8, 48, 24]."""
    upright = Image.new("RGB", (128, 64))
    upright.paste("white", (16, 8, 48, 24))
    exif = Image.Exif()
    # Orientations 6 and 8 undo each other, and each of the others undoes itself.
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    upright.save("upright.png", exif=exif)
    exif[0x0112] = orientation
    stored = ImageOps.exif_transpose(Image.open("upright.png"))
    stored.save(f"{orientation}.png", exif=exif)
    return f"{orientation}.png", stored.convert("L")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_are_in_upright_pixels(orientation):
    path, stored = turned_photo(orientation)
    mask = np.zeros((64, 128), np.uint8)
    mask[8:24, 16:48] = 1
    cases = [
        ([16, 8, 48, 24], {}),
        ([16, 8, 48, 24], {"sizes": [(0, 0)]}),
        ([32, 16, 96, 48], {"sizes": [(256, 128)]}),
        (stored.getbbox(), {"grid": "stored"}),
        *([(stored.getbbox(), {"sizes": [stored.size]})] if orientation > 4 else []),
    ]
    for box, options in cases:
        batch = whole_batch([path], targets=fields.Boxes([[box]], [[1]], **options))
        assert batch["targets"][0]["boxes"].tolist() == [[8, 8, 24, 24]], options
    masks = [fields.Mask([mask]), fields.Mask([stored], grid="stored")]
    for field in [*masks, *([fields.Mask([stored])] if orientation > 4 else [])]:
        batch = whole_batch([path], mask=field)
        assert ((batch["image"][0, 0] > 0) == batch["mask"][0]).all()


def test_a_small_overshoot_is_clipped_and_counted(capsys):
    stoker.core.console.log_to_console()
    batch = whole_batch([noise(64, 128)], targets=fields.Boxes([[[64, -2, 132, 32]]], [[1]]))
    assert batch["targets"][0]["boxes"].tolist() == [[32, 0, 64, 32]]
    assert "1 overshoot their image" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("box", "size", "message"),
    [
        ([0.1, 0.2, 0.5, 1.0], None, "between 0 and 1"),
        ([1, 1, 9, 9], (100, 100), "states a size of 100 x 100, but the image is 128 x 64"),
        ([1, 1, 9, 9], (64, 128), "states a size of 64 x 128"),
    ],
)
def test_boxes_that_cannot_be_placed_are_refused(box, size, message):
    with pytest.raises(UserError, match=message):
        whole_batch([noise(64, 128)], targets=fields.Boxes([[box]], [[1]], sizes=[size]))


def painted(*values, mode="L"):
    """A mask of upright stripes, one for each value."""
    stripes = np.array(values, np.uint8)[np.arange(64) * len(values) // 64]
    return Image.fromarray(np.stack([stripes] * 64)).convert(mode)


def with_palette(indices, colours):
    mask = painted(*indices)
    mask.putpalette([part for colour in colours for part in colour])
    return mask


def as_jpeg(mask):
    mask.convert("RGB").save("mask.jpg", quality=75)
    return Path("mask.jpg").read_bytes()


def blurred(mask):
    return mask.rotate(5, Image.Resampling.BILINEAR).filter(ImageFilter.GaussianBlur(1))


BLACK, GREEN, RED = (0, 0, 0), (0, 255, 0), (255, 0, 0)
MASKS = {
    "numbers": (lambda: [painted(0, 1, 2, 255)], [[0, 1, 2, 255]]),
    "numbers with gaps": (lambda: [painted(0, 7, 26, 255)], [[0, 7, 26, 255]]),
    "white on black": (lambda: [painted(0, 255, 0, 255)], [[0, 1, 0, 1]]),
    "one bit": (lambda: [painted(0, 255, 0, 255, mode="1")], [[0, 1, 0, 1]]),
    "one bit among greys": (
        lambda: [painted(0, 255, mode="1"), painted(255, 0)],
        [[0, 0, 1, 1], [1, 1, 0, 0]],
    ),
    "spaced greys": (lambda: [painted(0, 128, 255, 128)], [[0, 1, 2, 1]]),
    "soft edges": (lambda: [blurred(painted(0, 255, 255, 0))], [[0, 1, 1, 0]]),
    "soft greys": (lambda: [blurred(painted(0, 128, 255, 0))], [[0, 1, 2, 0]]),
    "JPEG": (lambda: [as_jpeg(blurred(painted(0, 255, 255, 0)))], [[0, 1, 1, 0]]),
    "colours": (lambda: [painted(BLACK, RED, GREEN, RED, mode="RGB")], [[0, 2, 1, 2]]),
    "one palette": (
        lambda: [with_palette(each, [BLACK, RED, GREEN]) for each in ((0, 2), (1, 2))],
        [[0, 0, 2, 2], [1, 1, 2, 2]],
    ),
    "palettes that differ": (
        lambda: [with_palette((0, 1), [BLACK, GREEN]), with_palette((1, 0), [GREEN, BLACK])],
        [[0, 0, 1, 1], [0, 0, 1, 1]],
    ),
    "numbers in optimised palettes": (
        lambda: [with_palette((0, 1), [BLACK, (grey,) * 3]) for grey in (1, 3, 255)],
        [[0, 0, 1, 1], [0, 0, 3, 3], [0, 0, 255, 255]],
    ),
}


@pytest.mark.parametrize("kind", MASKS)
def test_the_classes_of_masks_are_found(kind):
    make, expected = MASKS[kind]
    masks = make()
    batch = whole_batch(
        [noise(64, 64, seed) for seed in range(len(masks))], mask=fields.Mask(masks)
    )
    assert batch["mask"][:, 32, 8::16].tolist() == expected
    assert {*batch["mask"].unique().tolist()} == {n for row in expected for n in row}


@given(st.integers(0, 2**32), st.integers(2, 254), st.integers(1, 8))
def test_class_numbers_are_never_taken_for_greys(seed, classes, cell):
    from stoker.images.mask_coding import Census, Painted, coding_of

    cells = np.random.default_rng(seed).choice([*range(classes), 255], (24, 24)).astype(np.uint8)
    cells[0, :2] = 0, 1
    census = Census.of(Painted(cells.repeat(cell, 0).repeat(cell, 1)).census())
    assert coding_of(census, None, "").palette is None


def test_a_typed_palette_takes_jpeg_masks_but_no_unknown_class():
    mask = fields.Mask([as_jpeg(painted(0, 255))], palette=[255, 0])
    assert whole_batch([noise(64, 64)], mask=mask)["mask"][0, 32, 8::32].tolist() == [1, 0]
    with pytest.raises(UserError, match=r"its colour 12\d is not in `palette`"):
        whole_batch([noise(64, 64)], mask=fields.Mask([as_jpeg(painted(0, 128, 255))], [0, 255]))


def write_split(split, *masks, image="images/{}.png", mask="masks/{}.png"):
    for number, each in enumerate(masks):
        write_image(Path("d", split, image.format(number)), noise(64, 64, number + len(split)))
        Path("d", split, mask).parent.mkdir(exist_ok=True)
        each.save(Path("d", split, mask.format(number)))


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        (painted(0, 128, 255), painted(0, 255), [0, 2]),
        (
            with_palette((0, 1, 2), [BLACK, RED, GREEN]),
            with_palette((1, 0), [GREEN, BLACK]),
            [0, 2],
        ),
    ],
)
def test_validation_masks_are_read_as_trainings_are(train, val, expected, capsys):
    write_split("train", train)
    write_split("val", val)
    data = datamodule("d", *SEGMENT)
    [batch] = data.val_dataloader()
    assert batch["mask"][0, 32, 8::32].tolist() == expected and len(data.classes) == 3
    assert capsys.readouterr().out.count("`palette` overrides this") == 1


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{}_mask.png"),
        ("images/{}_leftImg8bit.png", "labels/{}_gtFine_labelIds.png"),
        ("images/img_{}.png", "masks/mask_{}.png"),
        ("{}_image.png", "{}_annotation.png"),
        ("{}.png", "{}_mask.png"),
        ("{}.jpg", "{}.png"),
    ],
)
def test_images_and_masks_are_paired_by_name(image, mask, capsys):
    write_split("train", *(painted(0, n) for n in range(1, 13)), image=image, mask=mask)
    data = datamodule("d", *SEGMENT, "data.val_share=0")
    train = data.splits["train"]
    found = {Path(train.name(row)).name: int(train[row]["mask"].max()) for row in range(len(train))}
    assert found == {Path(image.format(n)).name: n + 1 for n in range(12)}
    assert "paired by their names" in capsys.readouterr().out


def write_coco(path, names, **annotation):
    coco = {
        "categories": [{"id": 1, "name": "lamp"}],
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [
            {"image_id": n, "category_id": 1, "bbox": [1, 1, 5, 5], **annotation}
            for n in range(len(names))
        ],
    }
    return write(Path("d", path), json.dumps(coco))


def write_images(*names):
    for seed, name in enumerate(names):
        write_image(Path("d", name), noise(8, 8, seed))


@pytest.mark.parametrize(
    ("present", "annotations"),
    [
        (["a/1.png", "a/2.png", "b/1.png"], {"all.json": ["a/1.png", "b/1.png", "b/2.png"]}),
        (["a/1.png", "a/2.png"], {"all.json": ["b/2.png", "a/1.png", "a/2.png"]}),
        (["1.png", "2.png"], {"all.json": ["1.png", "2.png", "2.jpg"]}),
        (
            ["train/1.png", "train/2.png", "val/1.png"],
            {"train.json": ["1.png"], "val.json": ["2.png"]},
        ),
        (
            ["a/1.png", "a/2.png", "b/1.png"],
            {"a/x.json": ["1.png"], "b/x.json": ["1.png", "2.png"]},
        ),
    ],
)
def test_a_missing_image_is_never_replaced(present, annotations):
    write_images(*present)
    for path, names in annotations.items():
        write_coco(path, names)
    with pytest.raises(UserError, match=r"image (b/)?2\.(png|jpg), which is missing"):
        datamodule("d", *DETECT)


def test_paths_from_another_machine_and_converted_images_are_found():
    write_images("images/1.png", "images/2.png", "images/3.png")
    write_coco("all.json", ["C:\\photos\\1.png", "../export/2.png", "3.jpg"], iscrowd="0")
    train = datamodule("d", *DETECT, "data.val_share=0").splits["train"]
    assert [Path(train.name(row)).name for row in range(3)] == ["1.png", "2.png", "3.png"]
    assert all(len(train[row]["targets"]["boxes"]) == 1 for row in range(3))


@pytest.mark.parametrize(
    "text", ["[" * 100_000, "[]", '{"categories": 3}', '{"categories": [], "images": [7]}', "{"]
)
def test_malformed_json_is_named(text):
    write_images("1.png")
    write(Path("d/train.json"), text)
    with pytest.raises(UserError, match=r"train\.json cannot be read as COCO's JSON"):
        datamodule("d", *DETECT)
