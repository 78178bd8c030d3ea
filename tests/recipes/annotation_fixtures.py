"""Write one set of polygons in each annotation format.

A dataset maps each split to its scenes. An object is a class name with a polygon in pixels.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from pycocotools import mask as coco_mask

from fixtures import write


class Scene(NamedTuple):
    image: Path
    width: int
    height: int
    objects: list[tuple[str, np.ndarray]]


def corners(polygon):
    return [*polygon.min(axis=0).tolist(), *polygon.max(axis=0).tolist()]


def copy_image(scene, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(scene.image, folder / scene.image.name))


def yolo_rows(scene, classes, as_boxes):
    rows = []
    for name, polygon in scene.objects:
        points = polygon / [scene.width, scene.height]
        low, high = points.min(axis=0), points.max(axis=0)
        numbers = [*(low + high) / 2, *(high - low)] if as_boxes else points.ravel()
        rows.append(" ".join([str(classes.index(name)), *(f"{n:.6f}" for n in numbers)]) + "\n")
    return "".join(rows)


def write_yolo(root, dataset, classes, as_boxes, images, labels):
    """`images` and `labels` are the patterns of the folders. A background has no label file."""
    for split, scenes in dataset.items():
        for scene in scenes:
            copy_image(scene, root / images.format(split))
            if scene.objects:
                path = root / labels.format(split) / f"{scene.image.stem}.txt"
                write(path, yolo_rows(scene, classes, as_boxes))


def ultralytics(root, dataset, classes, as_boxes=False):
    write_yolo(root, dataset, classes, as_boxes, "images/{}", "labels/{}")
    settings = {"path": f"../datasets/{root.name}", "names": dict(enumerate(classes))}
    write(root / "pets.yaml", yaml.safe_dump(settings | {s: f"images/{s}" for s in dataset}))


def roboflow(root, dataset, classes, as_boxes=False):
    write_yolo(root, dataset, classes, as_boxes, "{}/images", "{}/labels")
    settings = {split: f"../{split}/images" for split in dataset}
    write(root / "data.yaml", yaml.safe_dump(settings | {"nc": len(classes), "names": classes}))


def yolo_lists(root, dataset, classes, as_boxes=False):
    write_yolo(root, dataset, classes, as_boxes, "images", "labels")
    for split, scenes in dataset.items():
        write(root / f"{split}.txt", "".join(f"./images/{s.image.name}\n" for s in scenes))
    settings = {split: f"{split}.txt" for split in dataset} | {"names": classes}
    write(root / "data.yaml", yaml.safe_dump(settings))


def darknet(root, dataset, classes, as_boxes=False):
    write_yolo(root, dataset, classes, as_boxes, "obj", "obj")
    for split, scenes in dataset.items():
        write(root / f"{split}.txt", "".join(f"data/obj/{s.image.name}\n" for s in scenes))
    write(root / "obj.names", "\n".join(classes))


def labelme(root, dataset, classes, as_boxes=False):
    for split, scenes in dataset.items():
        for scene in scenes:
            shapes = [
                {
                    "label": name,
                    "points": (np.reshape(corners(own), (2, 2)) if as_boxes else own).tolist(),
                    "group_id": None,
                    "shape_type": "rectangle" if as_boxes else "polygon",
                }
                for name, own in scene.objects
            ]
            sizes = {"imageHeight": scene.height, "imageWidth": scene.width}
            content = {"shapes": shapes, "imagePath": scene.image.name, "imageData": None} | sizes
            write(copy_image(scene, root / split).with_suffix(".json"), json.dumps(content))


def encoded(scene, polygon):
    return coco_mask.frPyObjects([polygon.ravel().tolist()], scene.height, scene.width)[0]


def coco(root, dataset, classes, as_boxes=False, as_rle=False):
    for split, scenes in dataset.items():
        images, annotations = [], []
        for number, scene in enumerate(scenes, 100):
            name = copy_image(scene, root / f"{split}2017").name
            size = {"width": scene.width, "height": scene.height}
            images.append({"id": number, "file_name": name} | size)
            for name, polygon in scene.objects:
                x1, y1, x2, y2 = corners(polygon)
                outline = [] if as_boxes else [polygon.ravel().tolist()]
                if as_rle:
                    outline = encoded(scene, polygon)
                    outline["counts"] = outline["counts"].decode()
                ids = {"image_id": number, "category_id": classes.index(name) + 1}
                annotations.append(
                    ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": outline}
                )
        categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write(root / f"annotations/instances_{split}2017.json", json.dumps(content))


def coco_rle(root, dataset, classes, as_boxes=False):
    coco(root, dataset, classes, as_boxes, as_rle=True)


WRITERS = [ultralytics, roboflow, yolo_lists, darknet, labelme, coco, coco_rle]
