"""Segmentation, detection and contrastive learning, on data in its published forms."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn.functional import cross_entropy

import stoker
from stoker import UserError
from stoker.pretrained import HuggingFaceDetector
from stoker.samples.batch import same_tensors
from stoker_project.recipes import generated
from stoker_project.recipes.segmentation import Segmenter

from fixtures import datamodule, needs_gloo, noise, python, table, weights, write
from image_fixtures import write_dataset, write_image
from recipe_fixtures import (
    assert_can_be_checked_and_timed,
    assert_trains_and_resumes_exactly,
    assert_two_devices_score_as_one,
    predicted,
)
from vision_fixtures import coco_scores, tiny_task_model

TINY = ("model.name=test_resnet", "model.pretrained=false", "model.width=32", "data.image_size=64")
SEGMENT = ("experiment=segmentation", *TINY, "trainer.precision=32")
DETECT = ("experiment=detection", *TINY, "loader.batch_size=8", "trainer.precision=32")
CONTRAST = ("experiment=contrastive", "model.width=4", "loader.batch_size=64")


BRIEF = ("trainer.max_epochs=1", "trainer.limit_train_batches=2", "trainer.precision=32")


def exported_lines(run, *images):
    """Export a run, and return what its predict.py prints."""
    stoker.run("task=export", f"checkpoint={run}", "run_dir=exported")
    ran = python("exported/predict.py", *images)
    assert ran.returncode == 0, ran.stderr
    return [*map(json.loads, ran.stdout.splitlines())]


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
    assert score == pytest.approx(result["metrics"]["test_miou"], abs=1e-4)
    assert result["per_class"]["iou"].keys() == {"0", "1", "2", "3"}
    again = stoker.run("task=eval", "checkpoint=run", "input=d")["metrics"]
    assert again["test_miou"] == pytest.approx(result["metrics"]["test_miou"], abs=1e-4)
    photos = [Path("d/test/images", name) for name in names]
    assert np.array_equal(stoker.load("run")(photos), found)
    assert "<figcaption>predicted" in folder.with_name("report.html").read_text("utf-8")
    [line] = exported_lines("run", photos[0])
    assert np.mean(np.array(Image.open(line["mask"])) == found[0]) > 0.97


@pytest.mark.slow
def test_detection_from_training_to_coco_json(capsys):
    result = assert_trains_and_resumes_exactly(DETECT, capsys)
    assert result["monitor"]["metric"] == "val_map_50"
    longer = ("trainer.max_epochs=25", "+trainer.check_val_every_n_epoch=25", "optim.lr=0.004")
    trained = stoker.run(*DETECT, *longer, "data.image_size=[56,80]", "run_dir=long")["metrics"]
    generated.shapes_with_boxes(Path("d"))
    truth = json.loads(Path("d/test.json").rename("d/test/labels.json").read_bytes())
    found = json.loads(predicted("d/test", "long").read_bytes())
    assert trained["test_map_50"] > 0.2
    names = {image["id"]: image["file_name"] for image in truth["images"]}
    assert all(Path(box["file_name"]).name == names[box["image_id"]] for box in found)
    assert coco_scores(truth, found)[:2] == pytest.approx(
        [trained["test_map"], trained["test_map_50"]], abs=2e-3
    )
    best = found[0]
    [answer], [line] = (
        stoker.load("long")([best["file_name"]]),
        exported_lines("long", best["file_name"]),
    )
    x, y, width, height = best["bbox"]
    assert answer["boxes"][0] == pytest.approx([x, y, x + width, y + height], abs=0.1)
    assert answer["labels"][0] == generated.SHAPES[best["category_id"]]
    assert np.abs(np.array(line["boxes"][:3]) - answer["boxes"][0]).max(axis=1).min() < 2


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
    photo = next((pets / "test").rglob("*.jpg"))
    [line], [embedding] = exported_lines("run", photo), stoker.load("run")([photo])
    assert np.dot(line["embedding"], embedding) > 0.99 and len(line["features"]) == 8 * 4
    write_pairs("{}/{}.png", "{}annot/{}.png")
    with pytest.raises(UserError, match="can provide only a timm backbone"):
        stoker.run(*SEGMENT, "data.root=d", "checkpoint=run")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_a_contrastive_checkpoint_starts_the_backbone_of_other_tasks(name):
    model = ("model=timm", f"model.name={name}", "model.pretrained=false")
    pets = f"data.root={write_dataset(Path('pets'))}"
    stoker.run("experiment=contrastive", pets, *model, *BRIEF, "run_dir=views")
    learnt = {key.replace("_", "."): weight for key, weight in weights("views", "best").items()}
    for task, path in {"segmentation": "pyramid", "detection": "backbone"}.items():
        start = ("checkpoint=views", "optim.lr=1e-12", "data.image_size=64", f"run_dir={task}")
        stoker.run(f"experiment={task}", *BRIEF, *start)
        body = {k: v for k, v in weights(task).items() if ".body." in k and k.endswith("weight")}
        assert len(body) > 10
        for key, weight in body.items():
            assert torch.allclose(
                weight, learnt[key.replace(f"{path}.body.", "").replace("_", ".")]
            )


@pytest.mark.slow
def test_a_detector_starts_a_run_with_other_classes():
    stoker.run(*DETECT, *BRIEF, "run_dir=shapes")
    for stem in "abcd":
        voc(stem, ("cat", [8, 4, 40, 20]))
    stoker.run(
        *DETECT, *BRIEF, "data.root=d", "checkpoint=shapes", "optim.lr=1e-12", "run_dir=cats"
    )
    old, new = weights("shapes", "best"), weights("cats")
    assert len(new["network.head.classification_head.cls_logits.bias"]) == 1
    name = "network.head.regression_head.bbox_ctrness.weight"
    assert torch.allclose(old[name], new[name])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["segformer", "detr", "rt_detr"])
def test_a_hugging_face_model_trains_and_is_exported(kind):
    task = "segmentation" if kind == "segformer" else "detection"
    folder = tiny_task_model(kind)
    result = stoker.run(
        f"experiment={task}", f"model.name={folder}", "data.image_size=64", *BRIEF, "run_dir=run"
    )
    shutil.rmtree(folder)
    assert stoker.load("run").trained.preprocessing["mean"] == pytest.approx(
        [0.25, 0.5, 0.75], abs=1e-4
    )
    metric = result["monitor"]["metric"].replace("val", "test")
    again = stoker.run("task=eval", "checkpoint=run")["metrics"]
    assert again[metric] == pytest.approx(result["metrics"][metric], abs=1e-4)
    assert stoker.run("task=export", "checkpoint=run")["export"]["largest_difference"] < 0.01


def test_a_pretrained_detector_keeps_the_classes_that_it_knows():
    folder = tiny_task_model("detr")
    old = HuggingFaceDetector(["cat", "Square"], folder).model.class_labels_classifier.weight
    new = HuggingFaceDetector(["square", "disc"], folder).model.class_labels_classifier.weight
    assert torch.equal(new[[0, 2]], old[[1, 2]]) and not (new[1] == old).any()


def test_a_segmentation_loss_never_sees_an_ignored_pixel():
    generator = torch.Generator().manual_seed(0)
    logits, masks = (
        torch.randn(2, 3, 4, 5, generator=generator),
        torch.randint(3, (2, 4, 5), generator=generator),
    )
    masks[0, :2] = 255
    batch, class_weights = {"image": logits, "mask": masks}, [1.0, 2.0, 5.0]
    expected = cross_entropy(logits, masks, torch.tensor(class_weights), ignore_index=255)
    own = torch.nn.CrossEntropyLoss(torch.tensor(class_weights))
    for options in ({"class_weights": class_weights}, {"loss": own}):
        module = Segmenter(3, network=torch.nn.Identity(), optim=None, **options)
        assert module.loss(batch) == pytest.approx(expected)
        assert module.loss(batch | {"mask": torch.full_like(masks, 255)}) == 0
    with pytest.raises(UserError, match="one weight for each of the 2 classes"):
        Segmenter(2, class_weights=class_weights, network=torch.nn.Identity(), optim=None)


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize(("command", "metric"), [(SEGMENT, "test_miou"), (DETECT, "test_map")])
def test_two_devices_score_as_one(command, metric):
    assert_two_devices_score_as_one([*command, "loader.batch_size=3"], metric)


@pytest.mark.slow
@pytest.mark.parametrize("command", [SEGMENT, DETECT, CONTRAST], ids=lambda command: command[0])
def test_the_doctor_and_the_benchmark_take_a_recipe(command):
    assert_can_be_checked_and_timed(command)
