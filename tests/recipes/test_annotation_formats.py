"""Each published format and layout gives the same boxes and masks, from `data.root` alone."""

import base64
import io
import json
import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

import stoker
from stoker import UserError, fields
from stoker.data import Context
from stoker.readers import BoxFiles, DataFiles, images_with_masks

import annotation_fixtures as formats
from annotation_fixtures import WRITERS, Scene
from fixtures import noise, write
from image_fixtures import write_image

# pycocotools triggers this warning in NumPy 2 for every mask that it decodes.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

CLASSES = ["cat", "dog", "no"]


def files_in(root, **options):
    return DataFiles(str(root), Context(), None, cache="none", **options)


def read_boxes(root, image_dir=None, **options):
    """Return the names and the upright boxes of each image, by split and stem."""
    files, found = files_in(root, **options), {}
    for split, own in BoxFiles(files, image_dir).splits().items():
        columns = [[getattr(each, key) for each in own] for key in ("boxes", "names", "size")]
        samples = files.samples(
            image=fields.Image([each.image for each in own], 8),
            boxes=fields.Boxes(*columns[:2], sizes=columns[2]),
        )
        for row, each in enumerate(own):
            found[split, each.image.stem] = (
                each.names,
                samples.fields["boxes"].upright(row).tolist(),
            )
    return found


def read_masks(root, image_dir=None, mask_dir=None, classes=()):
    """Return the classes, and the full-size mask of each image by split and stem."""
    files, found = files_in(root), {}
    splits = images_with_masks(files, image_dir, mask_dir, classes)
    for split, (images, masks) in splits.items():
        samples = files.samples(
            image=fields.Image(images, 8), mask=fields.Mask(masks, splits.palette)
        )
        for row, image in enumerate(images):
            found[split, image.stem] = samples.fields["mask"].upright(row)
    return splits.classes, found


def random_dataset(folder, seed):
    """Each image has up to three triangles, from large to small. One image has none."""
    rng, dataset = np.random.default_rng(seed), {}
    for split, counts in {"train": (3, 0), "val": (2,)}.items():
        for count in counts:
            width, height = rng.integers(20, 70, 2).tolist()
            objects = []
            for name, scale in zip(CLASSES[:count], (0.9, 0.6, 0.3), strict=False):
                points = np.array([[0, 0], [1, rng.random()], [rng.random(), 1]]) * scale
                objects.append((name, (points + rng.random(2) * (1 - scale)) * [width, height]))
            image = folder / f"{split[0]}{count}.png"
            write_image(image, noise(height, width, count))
            dataset.setdefault(split, []).append(Scene(image, width, height, objects))
    return dataset


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=2, derandomize=True)
@given(seed=st.integers(0, 2**32))
def test_every_format_gives_back_the_boxes_and_masks(writer, seed):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        dataset = random_dataset(top / "photos", seed)
        writer(top / "polygons", dataset, CLASSES)
        writer(top / "boxes", dataset, CLASSES, as_boxes=True)
        boxes = [read_boxes(top / "boxes"), read_boxes(top / "polygons")]
        classes, masks = read_masks(top / "polygons")
    assert classes == ["background", *CLASSES] and len(masks) == 3
    for split, scene in [(s, each) for s, own in dataset.items() for each in own]:
        expected = np.zeros((scene.height, scene.width), np.uint8)
        for name, polygon in scene.objects:
            expected[coco_mask.decode(formats.encoded(scene, polygon)) > 0] = classes.index(name)
        # YOLO's files round the coordinates.
        assert (masks[split, scene.image.stem] != expected).sum() <= 2
        corners = [formats.corners(polygon) for _, polygon in scene.objects]
        for names, found in (each[split, scene.image.stem] for each in boxes):
            assert names == [name for name, _ in scene.objects]
            assert np.allclose(found, corners, atol=1e-3)


def yolo(rows="0 0.5 0.5 0.5 0.5\n", settings="train: images\nnames: [cat, dog]\n"):
    write_image(Path("d/images/1.png"), noise(20, 40))
    write(Path("d/labels/1.txt"), rows)
    write(Path("d/data.yaml"), settings)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (
            "\ufeff0.0\t0.5  0.5 0.5 0.5\r\n\r\n",
            "\ufefftrain: [images]\r\nval:\r\nnames: [cat]\r\n",
        ),
        ("0 .5 .5 .5 .5", "train: C:\\old\\images\nval: C:\\old\\images\nnames: {0: cat}"),
        (
            "0 .5 .5 .5 .5",
            "path: /home/test/gone\ntrain: images\ntest: ../test/images\nnames: [cat]",
        ),
        ("0 .5 .5 .5 .5 .1 .1 2", "train: images\nkpt_shape: [1, 3]\nnames: [cat]"),
    ],
)
def test_yolo_files_are_read_as_people_write_them(rows, settings):
    yolo(rows, settings)
    expected = {("train", "1"): (["cat"], [[10, 5, 30, 15]])}
    assert read_boxes("d") == read_boxes("d/data.yaml") == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": "\n2 .5 .5 .5 .5"}, r"1\.txt .* line 2, the class 2 is not one of the 2"),
        ({"rows": "0 20 10 8 8"}, "not fractions"),
        ({"rows": "0 .5 .5 .5 .5 .9"}, "there are 6 numbers"),
        ({"rows": "0 .9 .5 .5 .5"}, "lies outside it, which is 40 x 20"),
        ({"settings": "train: train/images\nnames: [cat]"}, "where there are no images"),
        ({"settings": "train: images\nnc: 3\nnames: [cat]"}, "`nc` is 3"),
        ({"settings": "train: [images\n"}, r"data\.yaml cannot be read"),
    ],
)
def test_a_bad_yolo_file_is_named(changes, message):
    yolo(**changes)
    with pytest.raises(UserError, match=message):
        read_boxes("d")


def test_one_split_of_yolo_has_the_names_of_its_dataset():
    formats.ultralytics(Path("d"), random_dataset(Path("photos"), 0), CLASSES)
    assert read_boxes("d/images/val")["train", "v2"][0] == ["cat", "dog"]


def test_accents_match_in_either_unicode_form():
    yolo(settings="train: train.txt\nnames: [' cafe\u0301']")
    write(Path("d/train.txt"), "/old/images/\u00e9.png")
    for name in ("images/{}.png", "labels/{}.txt"):
        Path("d", name.format(1)).rename(Path("d", name.format("e\u0301")))
    assert [names for names, _ in read_boxes("d").values()] == [["caf\u00e9"]]


def test_a_skipped_label_file_does_not_become_a_background():
    yolo()
    write_image(Path("d/images/2.png"), noise(20, 40, 1))
    write(Path("d/labels/2.txt"), "0 .5 .5 .5 .5\ncat .5 .5 .5 .5")
    assert [*read_boxes("d", on_error="skip")] == [("train", "1")]


def test_polygons_and_fractions_follow_the_upright_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    yolo("1 0 0 .5 0 .5 .25 0 .25")
    Image.fromarray(noise(20, 40)).save("d/images/1.png", exif=exif)
    assert read_boxes("d")["train", "1"] == (["dog"], [[0, 0, 10, 10]])
    mask = read_masks("d")[1]["train", "1"]
    assert mask.shape == (40, 20) and (mask[:10, :10] == 2).all() and mask.sum() == 200


def test_boxes_alone_are_not_masks():
    yolo()
    with pytest.raises(UserError, match=r"no polygons.*experiment=detection"):
        read_masks("d")
    yolo("0 .5 .5 1 1\n1 0 0 .5 0 .5 1 0 1")
    assert read_masks("d")[1]["train", "1"][0, ::20].tolist() == [2, 255]


def test_typed_classes_number_the_polygons():
    yolo("0 0 0 1 0 1 1 0 1")
    assert read_masks("d", classes=["other", "dog", "cat"])[1]["train", "1"].max() == 2
    for classes, message in ((["cat", "dog"], "Class 0 is cat"), (["other", "dog"], "classes cat")):
        with pytest.raises(UserError, match=message):
            read_masks("d", classes=classes)


def test_every_shape_of_labelme_is_read():
    Image.new("1", (3, 2), 1).save(png := io.BytesIO(), "PNG")
    shapes = [
        ("box", "rectangle", [[10, 10], [0, 0]], {"group_id": 1}),
        ("box", "rectangle", [[30, 0], [40, 5]], {"group_id": 1}),
        ("ball", "circle", [[20, 38], [20, 30]], {}),
        ("spot", "mask", [[2, 2], [4, 3]], {"mask": base64.b64encode(png.getvalue()).decode()}),
        ("__ignore__", None, [[0, 20], [4, 20], [4, 24], [0, 24]], {}),
        ("nose", "point", [[5, 5]], {}),
    ]
    shapes = [dict(label=n, shape_type=kind, points=at, **more) for n, kind, at, more in shapes]
    content = {"shapes": shapes, "imagePath": "..\\old.png", "imageWidth": 40, "imageHeight": 40}
    write(Path("d/1.json"), json.dumps(content))
    write_image(Path("d/1.png"), noise(40, 40))
    boxes = [[0, 0, 40, 10], [12, 30, 28, 40], [2, 2, 5, 4]]
    assert read_boxes("d")["train", "1"] == (["box", "ball", "spot"], boxes)
    classes, masks = read_masks("d")
    assert classes == ["background", "ball", "box", "spot"]
    counts = np.bincount(masks["train", "1"].ravel())
    assert counts[[2, 3, 255]].tolist() == [144, 6, 16] and counts[1] == pytest.approx(132, abs=4)


def write_coco(*annotations):
    categories = [(0, "animals", "none"), (4, "cat", "animals"), (9, "dog", "animals")]
    content = {
        "categories": [{"id": n, "name": name, "supercategory": s} for n, name, s in categories],
        "images": [{"id": 42, "file_name": "1.png", "width": 8, "height": 4}],
        "annotations": [{"image_id": 42, "category_id": 4, **each} for each in annotations],
    }
    write(Path("d/_annotations.coco.json"), json.dumps(content))
    write(Path("d/notes.json"), "{}")
    write_image(Path("d/1.png"), noise(8, 16))


def test_coco_keeps_its_ids_areas_and_crowds():
    crowd = {"iscrowd": 1, "segmentation": {"size": [4, 8], "counts": [24, 8]}}
    write_coco({"bbox": [0, 0, 2, 2], "area": 3, "segmentation": [[0, 0, 2, 0, 2, 2, 0, 2]]}, crowd)
    reader = BoxFiles(files_in("d"), None)
    [sample] = reader.splits()["train"]
    assert sample.image_id == 42 and reader.category_ids == {"cat": 4, "dog": 9}
    assert [(each.area, each.is_crowd) for each in sample.objects] == [(3, False), (None, True)]
    boxes = fields.Boxes([sample.boxes], [sample.names], sizes=[sample.size])
    field = stoker.Samples(image=fields.Image([sample.image], 8), boxes=boxes).fields["boxes"]
    assert field.upright(0).tolist() == [[0, 0, 4, 4]]
    assert field.upright(0, [sample.objects[1].box]).tolist() == [[12, 0, 16, 8]]
    classes, masks = read_masks("d")
    assert classes == ["background", "cat", "dog"]
    assert masks["train", "1"].sum(axis=0).tolist() == [4] * 4 + [0] * 8 + [8] * 4


@pytest.mark.parametrize(
    "segmentation",
    [
        {"size": [4, 8], "counts": [3, 4]},
        {"size": [4, 8], "counts": "34"},
        {"size": [4, 8], "counts": "3 4!"},
        [[0, 0, 1e12, 0, 2, 2]],
        [[0, 0, 1]],
    ],
)
def test_a_damaged_outline_is_named(segmentation):
    write_coco({"bbox": [0, 0, 2, 2], "segmentation": segmentation})
    with pytest.raises(UserError, match=r"coco\.json cannot be read as COCO's JSON"):
        read_masks("d")


def test_voc_marks_difficult_objects():
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    objects = (f"<object><name>a</name><difficult>{n}</difficult>{box}</object>" for n in (0, 1))
    write(Path("d/1.xml"), f"<annotation>{''.join(objects)}</annotation>")
    write(Path("d/project.xml"), "<project/>")
    write_image(Path("d/1.png"), noise(8, 8))
    [sample] = BoxFiles(files_in("d"), None).splits()["train"]
    assert [each.is_difficult for each in sample.objects] == [False, True] and sample.boxes[1:]


STEMS = {"train": ("a_1", "b_2"), "val": ("c_3", "d_4")}


def write_layout(image, mask, others=(), colours=None):
    """The mask of image number n has the classes 0 and n. Return the expected highest classes."""
    expected = {}
    for split, stem in [(s, each) for s, own in STEMS.items() for each in own]:
        number, names = int(stem[-1]), {"split": split, "stem": stem}
        values = np.repeat(np.array([[0, number]] * 12, np.uint8), 6, axis=1)
        write_image(Path("d", mask.format(**names)), values if colours is None else colours[values])
        for pattern in (image, *others):
            write_image(Path("d", pattern.format(**names)), noise(12, 12, number))
        expected[split, Path(image.format(**names)).stem] = number
    return expected


def highest(masks):
    return {key: mask.max() for key, mask in masks.items()}


LAYOUTS = {
    "VOC": (
        "VOC2012/JPEGImages/{stem}.jpg",
        "VOC2012/SegmentationClass/{stem}.png",
        ["VOC2012/SegmentationObject/{stem}.png"],
        {f"VOC2012/ImageSets/Segmentation/{s}.txt": "\n".join(STEMS[s]) for s in STEMS},
    ),
    "Cityscapes": (
        "leftImg8bit_trainvaltest/leftImg8bit/{split}/bonn/{stem}_leftImg8bit.png",
        "gtFine_trainvaltest/gtFine/{split}/bonn/{stem}_gtFine_labelIds.png",
        ["gtFine_trainvaltest/gtFine/{split}/bonn/{stem}_gtFine_color.png"],
        {"gtFine_trainvaltest/gtFine/train/bonn/a_1_gtFine_polygons.json": '{"objects": []}'},
    ),
    "ADE20K": ("ADE/images/{split}/{stem}.jpg", "ADE/annotations/{split}/{stem}.png", [], {}),
    "Oxford pets": (
        "images/{stem}.jpg",
        "annotations/trimaps/{stem}.png",
        [],
        {"annotations/trainval.txt": "a_1 1 1\nb_2 1 1", "annotations/val.txt": "c_3 2\nd_4 2"},
    ),
    "fastai": ("images/{stem}.png", "labels/{stem}_P.png", [], {"valid.txt": "c_3.png\nd_4.png"}),
    "Carvana": ("{split}/{stem}.jpg", "{split}_masks/{stem}_mask.png", [], {}),
    "ISIC": ("{split}_Input/{stem}.jpg", "{split}_GroundTruth/{stem}_segmentation.png", [], {}),
    "Roboflow": ("{split}/{stem}.rf.0.jpg", "{split}/{stem}.rf.0_mask.png", [], {}),
    "a parent named masks": ("masks/{split}/img/{stem}.jpg", "masks/{split}/gt/{stem}.png", [], {}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_published_layouts_of_masks_need_only_the_root(name):
    image, mask, others, texts = LAYOUTS[name]
    expected = write_layout(image, mask, others)
    for path, text in texts.items():
        write(Path("d", path), text)
    assert highest(read_masks("d")[1]) == expected


COLOURS = np.array([[9, 9, 9], [200, 0, 0], [0, 200, 0], [0, 0, 200], [0, 90, 90]], np.uint8)
NAMES = ["void", "traffic light", "car", "sky", "road"]


@pytest.mark.parametrize(
    ("name", "header", "line", "colours"),
    [
        ("class_dict.csv", "name,r,g,b", "{name}, {r}, {g}, {b}", COLOURS),
        ("class_dict.csv", "B;G;R;Name;Note", "{b};{g};{r}.0;{name};checked", None),
        ("label_colors.txt", "", "{r} {g} {b}\t\t{name}", COLOURS),
        ("labelmap.txt", "# label:color_rgb:parts:actions", "{name}:{r},{g},{b}::", COLOURS),
        ("train/_classes.csv", "Pixel Value, Class", "{number}, {name}", None),
        ("codes.txt", "", "{name}", None),
    ],
)
def test_a_class_list_names_and_orders_the_classes(name, header, line, colours):
    expected = write_layout("{split}/{stem}.png", "{split}_labels/{stem}_L.png", colours=colours)
    lines = [
        line.format(name=NAMES[n], number=n, r=r, g=g, b=b) for n, (r, g, b) in enumerate(COLOURS)
    ]
    write(Path("d", name), "\r\n".join([header, *lines]), "utf-8-sig")
    classes, masks = read_masks("d")
    assert classes == NAMES and highest(masks) == expected


def test_the_colours_of_masks_are_found_and_listed(capsys):
    stoker.core.console.log_to_console()
    write_layout("images/{stem}.png", "masks/{stem}.png", colours=COLOURS)
    assert highest(read_masks("d")[1])["train", "a_1"] == 4
    said = " ".join(capsys.readouterr().out.split())
    assert "[0, 0, 200] is class 0" in said and "[200, 0, 0] is class 4" in said


@pytest.mark.parametrize(
    ("image", "mask", "others"),
    [
        ("scans/{split}/{stem}.png", "lesions/{split}/{stem}.png", []),
        ("images/{split}/{stem}.png", "masks/{split}/{stem}.png", ["labels/{split}/{stem}.png"]),
    ],
)
def test_the_override_in_the_error_works(image, mask, others):
    expected = write_layout(image, mask, others)
    with pytest.raises(UserError) as raised:
        read_masks("d")
    keys = dict(key.split("=") for key in shlex.split(str(raised.value).rpartition("pass ")[2]))
    assert highest(read_masks("d", keys["data.image_dir"], keys["data.mask_dir"])[1]) == expected


def test_an_unknown_layout_is_described():
    write_image(Path("d/photos/1.png"), noise(8, 8))
    write(Path("d/boxes.csv"), "x,y")
    for read in (read_boxes, read_masks):
        pattern = r"(?s)1 \.csv, 1 \.png in photos.*COCO.*LabelMe.*YOLO.*data\.image_dir"
        with pytest.raises(UserError, match=pattern):
            read("d")
    with pytest.raises(UserError, match=r"looked for .*photo and .*Did you mean photos"):
        read_boxes("d", "photo")


def test_masks_are_cached_at_the_size_of_their_images():
    mask = np.zeros((400, 600), np.uint8)
    mask[:, 300:], mask[0, 0] = 1, 7
    small, whole = (
        stoker.Samples(
            image=fields.Image([noise(400, 600)], 14, store_size=size), mask=fields.Mask([mask])
        )
        for size in ("auto", None)
    )
    field = small.fields["mask"]
    assert field.stored(0).shape == (16, 24) and field.stored(0).max() == 1
    assert field.highest_class()[0] == 7 and np.array_equal(field.upright(0), mask)
    assert field.target_digests() == whole.fields["mask"].target_digests()
    assert small[0]["mask"][0].tolist() == [0] * 7 + [1] * 7
