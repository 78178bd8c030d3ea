"""Segmentation, detection and contrastive learning, on data in its published forms."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import stoker
from stoker import UserError
from stoker.samples.batch import same_tensors
from stoker_project.recipes import generated

from fixtures import datamodule, needs_gloo, noise, table, weights, write
from image_fixtures import write_dataset, write_image
from recipe_fixtures import (
    assert_can_be_checked_and_timed,
    assert_trains_and_resumes_exactly,
    assert_two_devices_score_as_one,
    predicted,
)

TINY = ("model.name=test_resnet", "model.pretrained=false", "model.width=32", "data.image_size=64")
SEGMENT = ("experiment=segmentation", *TINY, "trainer.precision=32")
DETECT = ("experiment=detection", *TINY, "loader.batch_size=8", "trainer.precision=32")
CONTRAST = ("experiment=contrastive", "model.width=4", "loader.batch_size=64")


def mask_of(seed):
    return np.roll(np.uint8([[0, 1], [2, seed // 4]]), seed).repeat(16, 0).repeat(24, 1)


def write_pairs(image_form, mask_form, splits=("train", "val")):
    """Each image shows its own mask, and the stems repeat from split to split."""
    for seed, (split, stem) in enumerate((split, stem) for split in splits for stem in "ab"):
        places = (Path("d", form.format(split, stem)) for form in (image_form, mask_form))
        write_image(next(places), np.dstack([100 * mask_of(seed)] * 3))
        write_image(next(places), mask_of(seed))


@pytest.mark.parametrize(
    ("images", "masks", "keys"),
    [
        ("{}/{}.png", "{}annot/{}.png", ()),
        ("{}/images/{}.bmp", "{}/masks/{}.png", ()),
        ("images/{}/{}.png", "annotations/{}/{}.png", ()),
        ("{}_images/{}.png", "{}_labels/{}.tif", ()),
        ("x/{}/{}.png", "y/{}/{}.png", ("data.image_dir=d/x", "data.mask_dir=d/y")),
    ],
)
def test_each_image_gets_its_own_mask(images, masks, keys):
    write_pairs(images, masks)
    data = datamodule(None if keys else "d", *SEGMENT, *keys)
    assert data.summary.counts == {"train": 2, "val": 2, "test": 0}
    assert data.classes == ["0", "1", "2"] and not data.summary.left_out
    [batch] = data.dataloader("val")
    assert torch.equal(
        batch["image"][:, 0, 8::32, 8::32].long(), 100 * batch["mask"][:, 8::32, 8::32]
    )


def test_voc_lists_choose_the_splits_of_masks():
    for seed, stem in enumerate("abc"):
        write_image(Path(f"d/JPEGImages/{stem}.jpg"), noise(32, 48, seed))
    for stem, split in zip("ab", ("train", "val"), strict=True):
        write_image(Path(f"d/SegmentationClass/{stem}.png"), mask_of(0))
        write_image(Path(f"d/SegmentationObject/{stem}.png"), mask_of(1))
        write(Path(f"d/ImageSets/Segmentation/{split}.txt"), f"{stem}\r\n")
    data = datamodule("d", *SEGMENT)
    assert [Path(data.splits[split].name(0)).name for split in data.splits] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize(
    "keys", [["data.ignore=2"], ["data.ignore=void", "data.classes=[a,b,void]"]]
)
def test_a_void_class_is_255(keys):
    write_pairs("{}/{}.png", "{}annot/{}.png")
    [batch] = datamodule("d", *SEGMENT, *keys).dataloader("val")
    assert batch["mask"].unique().tolist() == [0, 1, 255]


def test_bad_masks_are_named():
    write_pairs("{}/{}.png", "{}annot/{}.png")
    with pytest.raises(UserError, match=r"trainannot.a.png holds the class 2.*data.ignore=2"):
        datamodule("d", *SEGMENT, "data.classes=[a,b]")
    with pytest.raises(UserError, match="has no folder of masks"):
        datamodule("d/train", *SEGMENT)
    Path("d/valannot/b.png").unlink()
    with pytest.raises(
        UserError, match=r"1 sample that cannot be read:\s.*val.b.png: it has no mask"
    ):
        datamodule("d", *SEGMENT)


@pytest.mark.parametrize("recipe", ["segmentation", "detection", "contrastive"])
def test_a_recipe_skips_bad_files_and_gives_the_same_batches_with_any_cache(recipe):
    root = Path("d")
    root.mkdir()
    write = {"segmentation": generated.shapes_with_masks, "detection": generated.shapes_with_boxes}
    write.get(recipe, generated.shapes)(root)
    photo = next(
        p for p in sorted(root.rglob("*.*g")) if "train" in str(p) and "mask" not in str(p)
    )
    photo.write_bytes(photo.read_bytes()[:100])
    typed = [f"experiment={recipe}", "data.root=d", "data.image_size=32", "loader=single"]
    with pytest.raises(UserError, match=rf"(?s){photo.name}.*data\.on_error=skip"):
        stoker.datamodule(*typed)

    def first_batch(*overrides):
        data = stoker.datamodule(*typed, "data.on_error=skip", *overrides)
        assert data.summary.skipped == 1 and photo.name in data.summary.skipped_samples[0]
        return data.summary, next(iter(data.train_dataloader()))

    summary, batch = first_batch()
    uncached, same = first_batch("data.cache=none")
    assert uncached.cache == "none" and same_tensors(batch, same)
    assert first_batch("data.store_format=jpeg")[0].cache_bytes != summary.cache_bytes


def test_every_split_of_deep_images_is_scaled_as_training_is():
    for split, top in {"train": 1000, "val": 500}.items():
        write_image(Path(f"d/{split}annot/a.png"), mask_of(0))
        Path("d", split).mkdir()
        bands = np.dstack([top * (mask_of(0) > 0).astype(np.uint16)] * 5)
        tifffile.imwrite(f"d/{split}/a.tif", bands, photometric="minisblack", planarconfig="contig")
    [batch] = datamodule("d", *SEGMENT).dataloader("val")
    assert batch["image"].shape[1] == 5 and batch["image"].max() == pytest.approx(127.5, abs=0.01)


def voc(stem, *objects):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    parts = (
        f"<object><name>{n}</name><bndbox>{sides.format(*b)}</bndbox></object>" for n, b in objects
    )
    write_image(Path(f"d/JPEGImages/{stem}.jpg"), noise(32, 128, ord(stem)))
    text = f"<annotation><filename>old.jpg</filename>{''.join(parts)}</annotation>"
    write(Path(f"d/Annotations/{stem}.xml"), text)


def test_voc_and_coco_give_the_same_boxes(capsys):
    voc("a", ("cat", [8, 4, 40, 20]))
    voc("b", ("dog", [64, 0, 128, 16.0]), ("dog", [5, 5, 5, 5]))
    voc("c")
    for split, stems in {"trainval": "a b c", "val": "b c"}.items():
        write(Path(f"d/ImageSets/Main/{split}.txt"), stems.replace(" ", "\n"))
    boxes = {"train": {"a": [(7, [8, 4, 32, 16])]}, "val": {"b": [(3, [64, 0, 64, 16])], "c": []}}
    for split, own in boxes.items():
        coco = {
            "categories": [{"id": 3, "name": "dog"}, {"id": 7, "name": "cat"}],
            "images": [{"id": stem, "file_name": f"{stem}.jpg"} for stem in own],
            "annotations": [
                {"image_id": s, "category_id": n, "bbox": box} for s in own for n, box in own[s]
            ],
        }
        write(Path(f"coco/instances_{split}2017.json"), json.dumps(coco), "utf-8-sig")
    for data in (datamodule("d", *DETECT), datamodule("coco", *DETECT, "data.image_dir=d")):
        [batch] = data.dataloader("val")
        dog, nothing = batch["targets"]
        assert data.classes == ["cat", "dog"] and not len(nothing["boxes"])
        assert (dog["boxes"].tolist(), dog["labels"].tolist()) == ([[32, 0, 64, 32]], [2])
    assert "b.jpg, box [5.0, 5.0, 5.0, 5.0]. A box needs" in " ".join(
        capsys.readouterr().err.split()
    )


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([8, 4, 140, 20], r"a.jpg is empty or lies outside"),
        ([8, 4, "", 20], "a.xml cannot be read"),
    ],
)
def test_a_bad_box_is_named_with_its_file(box, message):
    voc("a", ("cat", box))
    with pytest.raises(UserError, match=message):
        datamodule("d", *DETECT)


def test_contrastive_learning_has_two_views_and_leaves_the_test_split_alone():
    data = datamodule(write_dataset(Path("pets")), *CONTRAST)
    assert data.summary.counts == {"train": 32, "val": 4, "test": 9}
    first, second = next(iter(data.dataloader("train")))["image"]
    assert first.shape == second.shape and not torch.equal(first, second)


@pytest.mark.slow
def test_segmentation_from_training_to_masks(capsys):
    result = assert_trains_and_resumes_exactly(SEGMENT, capsys)
    assert result["monitor"]["metric"] == "val_miou"
    generated.shapes_with_masks(Path("d"))
    folder = predicted("d/test/images")
    names = sorted(path.name for path in Path("d/test/masks").iterdir())
    true, found = (
        [np.array(Image.open(p / n)) for n in names] for p in (Path("d/test/masks"), folder)
    )
    score = jaccard_score(np.ravel(true), np.ravel(found), average="macro")
    assert score == pytest.approx(result["metrics"]["test_miou"], abs=0.02)
    again = stoker.run("task=eval", "checkpoint=run", "input=d")["metrics"]
    assert again["test_miou"] == pytest.approx(result["metrics"]["test_miou"], abs=1e-4)
    with pytest.raises(UserError, match="neither exported nor called"):
        stoker.run("task=export", "checkpoint=run")


@pytest.mark.slow
def test_detection_from_training_to_coco_json(capsys):
    result = assert_trains_and_resumes_exactly(DETECT, capsys)
    assert result["monitor"]["metric"] == "val_map_50"
    longer = ("trainer.max_epochs=25", "+trainer.check_val_every_n_epoch=25", "optim.lr=0.004")
    trained = stoker.run(*DETECT, *longer, "run_dir=long")["metrics"]["test_map_50"]
    generated.shapes_with_boxes(Path("d"))
    found = json.loads(predicted("d/test", "long").read_bytes())
    truth = json.loads(Path("d/test.json").read_bytes())
    assert trained > 0.2 and found["categories"] == truth["categories"]
    # The surest box of an image lies on one of its shapes, in the pixels of the original.
    numbers = {image["file_name"]: image["id"] for image in truth["images"]}
    gaps = []
    for image in found["images"]:
        own = [box for box in found["annotations"] if box["image_id"] == image["id"]]
        surest, number = (
            max(own, key=lambda box: box["score"]),
            numbers[Path(image["file_name"]).name],
        )
        true = np.array([box["bbox"] for box in truth["annotations"] if box["image_id"] == number])
        gaps.append(np.abs(true - surest["bbox"]).max(axis=1).min())
    assert np.median(gaps) < 12


@pytest.mark.slow
def test_a_contrastive_checkpoint_starts_a_probe(capsys):
    assert_trains_and_resumes_exactly(CONTRAST, capsys)
    pets = write_dataset(Path("pets"))
    rows = table(predicted(pets / "test"))
    assert len(rows) == 9 and len(rows[0]) == 1 + 128
    probe = ("finetune=probe", "data.image_size=32", "trainer.max_epochs=1", "run_dir=probe")
    stoker.run("data=image_folder", f"data.root={pets}", "checkpoint=run", *probe)
    name = "network.features.0.0.weight"
    assert torch.equal(weights("probe")[name], weights("run", "best")[name])


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize(("command", "metric"), [(SEGMENT, "test_miou"), (DETECT, "test_map")])
def test_two_devices_score_as_one(command, metric):
    assert_two_devices_score_as_one([*command, "loader.batch_size=3"], metric)


@pytest.mark.slow
@pytest.mark.parametrize("command", [SEGMENT, DETECT, CONTRAST], ids=lambda command: command[0])
def test_the_doctor_and_the_benchmark_take_a_recipe(command):
    assert_can_be_checked_and_timed(command)
