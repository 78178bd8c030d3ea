"""Read the objects in Pascal VOC's XML, COCO's JSON and LabelMe's JSON."""

import base64
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from pycocotools import mask as coco_mask

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.images.mask_coding import decoded
from stoker.images.pixels import MAX_MEGAPIXELS
from stoker.images.shapes import Outline
from stoker.readers.annotations.image_index import listed_splits
from stoker.readers.annotations.objects import (
    Annotated,
    Format,
    Instance,
    as_points,
    box_around,
    class_name,
    is_set,
    read_json,
    stated_size,
    with_suffix,
)
from stoker.readers.tables.rows import first_bytes
from stoker.samples.hold_out import split_named

# LabelMe's labels for the regions that are not objects.
IGNORED, BACKGROUND = "__ignore__", "_background_"
_HEAD = 1 << 16
_VOC_ROOT = re.compile(rb"<annotation[\s>]")
_JSON_KEY = re.compile(rb'"(images|annotations|shapes)"\s*:')
_CIRCLE = np.stack([f(np.linspace(0, 2 * np.pi, 128, endpoint=False)) for f in (np.cos, np.sin)], 1)


def _search(path: Path, pattern: re.Pattern[bytes]) -> bytes | None:
    """Return the first match in a file. The rest is read only if the file's start has no match."""
    for count in (_HEAD, -1):
        # Without its NULs, ASCII text in UTF-16 matches too.
        if found := pattern.search(first_bytes(path, count).replace(b"\0", b"")):
            return found[0]
    return None


def _is_labelme(path: Path) -> bool:
    return b"shapes" in (_search(path, _JSON_KEY) or b"")


class Voc(Format):
    """Pascal VOC's format, which has an XML file of boxes for each image."""

    title = "Pascal VOC's XML"

    def find(self, paths: list[Path]) -> list[Path]:
        # A file that is named after an image is read whatever it contains, to report any damage.
        xmls = with_suffix(paths, ".xml")
        return [xml for xml in xmls if xml.stem in self.index.stems or _search(xml, _VOC_ROOT)]

    def splits(self, found: list[Path]) -> dict[str, list[Annotated]]:
        files = self.files
        listed = listed_splits(files, {xml.stem for xml in found}, "Main")
        xmls = [xml for xml in found if not listed or xml.stem in listed]
        splits = files.by_split(
            xmls, lambda xml: listed.get(xml.stem) or files.split_of(xml.parent), "XML files"
        )
        return {split: self.read_each(own, self._read) for split, own in splits.items()}

    def _read(self, path: Path) -> list[Annotated]:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"its root element is <{root.tag}>, and not <annotation>")
        image = self.index.find_own(path, root.findtext("filename", "").strip())
        size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
        sample = Annotated(image, size=size)
        for each in root.findall("object"):
            sides = (each.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
            name, box = class_name(each.findtext("name")), [float(side or "") for side in sides]
            self.add(sample, Instance(name, box, is_difficult=is_set(each.findtext("difficult"))))
        return [sample]


class Coco(Format):
    """COCO's format, which has a JSON file of boxes, polygons and RLE for each split."""

    title = "COCO's JSON"

    def find(self, paths: list[Path]) -> list[Path]:
        def is_coco(path: Path) -> bool:
            if key := _search(path, _JSON_KEY):
                return b"shapes" not in key
            # A file that is named after a split is read whatever it contains, to report any damage.
            is_of_split = bool(split_named(path.stem)) and path.stem not in self.index.stems
            return is_of_split or path == self.files.root

        jsons = with_suffix(paths, ".json")
        instances = [path for path in jsons if path.name.startswith("instances")]
        return instances or [*filter(is_coco, jsons)]

    def splits(self, found: list[Path]) -> dict[str, list[Annotated]]:
        splits = self.files.by_split(found, self.files.split_of, self.title)
        return {split: self.read_each(own, self._read) for split, own in splits.items()}

    def image_ids(self, found: list[Path]) -> dict[Path, int | str]:
        """Return the id of each image that these files list. A listed image may be absent."""
        ids = {}
        self.files.take(found)
        for path in found:
            with self.parsing(path):
                for image in read_json(path)["images"]:
                    with suppress(UserError):
                        ids[self.index.find(image["file_name"], path)] = image["id"]
        return ids

    def _read(self, path: Path) -> list[Annotated]:
        coco = read_json(path)
        names = {c["id"]: class_name(c["name"]) for c in coco["categories"]}
        samples = {
            image["id"]: Annotated(
                self.index.find(image["file_name"], path),
                size=stated_size(image.get("width"), image.get("height")),
                image_id=image["id"],
            )
            for image in coco["images"]
        }
        if len(samples) < len(coco["images"]):
            raise ValueError("two of its images have the same id")
        used = set()
        for each in coco["annotations"]:
            for key, known in (("image_id", samples), ("category_id", names)):
                if each[key] not in known:
                    raise ValueError(f"an annotation has the unknown {key} {each[key]!r:.40}")
            used.add(each["category_id"])
            self.add(samples[each["image_id"]], self._instance(each, names[each["category_id"]]))
        # Roboflow lists the parent of all classes as a further category, which has no objects.
        parent_of = {c["id"]: c.get("supercategory") for c in coco["categories"]}
        children = Counter(parent_of.values())
        for number, name in names.items():
            is_parent = children[name] > (parent_of[number] == name)
            if number in used or (name and not is_parent):
                self.category_ids.setdefault(name, number)
        crowds = sum(each.is_crowd for sample in samples.values() for each in sample.objects)
        if crowds and not self.needs_outlines:
            say("boxes", f"{crowds:,} crowds in {path.name} are not trained on")
        return [*samples.values()]

    def _instance(self, annotation: dict[str, Any], name: str) -> Instance:
        outline, segmentation = None, annotation.get("segmentation")
        if segmentation and (self.needs_outlines or not annotation.get("bbox")):
            outline = _coco_outline(segmentation)
        if outline and not annotation.get("bbox"):
            box = _box_of(outline)
        else:
            x, y, width, height = map(float, annotation["bbox"])
            box = [x, y, x + width, y + height]
        area = None if annotation.get("area") in (None, "") else float(annotation["area"])
        is_crowd = is_set(annotation.get("iscrowd"))
        return Instance(name, box, area, is_crowd, outline=outline if self.needs_outlines else None)


def _coco_outline(segmentation: Any) -> Outline:
    """Check a `segmentation`, which is a list of polygons, or RLE that may be uncompressed."""
    if not isinstance(segmentation, dict):
        polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # A polygon of one or two points covers no pixel.
        return [points for points in map(as_points, filter(None, polygons)) if len(points) > 2]
    (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
    if min(height, width) < 1 or height * width > MAX_MEGAPIXELS * 1e6:
        raise ValueError(f"an RLE states the size {width} x {height}")
    # pycocotools would leave the pixels beyond the last run uninitialised.
    runs = np.array(counts, np.int64) if isinstance(counts, list) else _run_lengths(counts)
    if runs.sum() != height * width or runs.min() < 0:
        raise ValueError(f"the counts of an RLE do not add up to its size, {width} x {height}")
    return dict(coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width))


def _run_lengths(compressed: str) -> np.ndarray:
    """Return the counts of a compressed RLE, which pycocotools does not expose."""
    if not re.fullmatch(r"[0-o]*[0-O]", compressed):
        raise ValueError(f"the counts of an RLE are damaged: {compressed!r:.40}")
    # A character has five bits of a signed number, and a sixth bit that is set if more follow.
    codes = np.frombuffer(compressed.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    starts = np.append(0, ends[:-1] + 1)
    digits = np.where(codes < 32, (codes ^ 16) - 16, codes - 32)
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(ends - starts + 1))
    runs = np.add.reduceat(digits << shifts, starts)
    # From the fourth count on, the text has the difference from the count before the last.
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def _box_of(outline: Outline) -> list[float]:
    if isinstance(outline, dict):
        x, y, width, height = coco_mask.toBbox(outline).tolist()
        return [x, y, x + width, y + height]
    return box_around(np.concatenate(outline))


class LabelMe(Format):
    """LabelMe's format, which has a JSON file of shapes for each image."""

    title = "LabelMe's JSON"
    has_depth_order = True

    def find(self, paths: list[Path]) -> list[Path]:
        jsons = with_suffix(paths, ".json")
        if not any(map(_is_labelme, jsons)):
            return []
        # A file that is named after an image is read whatever it contains, to report any damage.
        return [path for path in jsons if path.stem in self.index.stems or _is_labelme(path)]

    def splits(self, found: list[Path]) -> dict[str, list[Annotated]]:
        files = self.files
        splits = files.by_split(found, lambda path: files.split_of(path.parent), self.title)
        return {split: self.read_each(own, self._read) for split, own in splits.items()}

    def _read(self, path: Path) -> list[Annotated]:
        labelme = read_json(path)
        image = self.index.find_own(path, labelme.get("imagePath") or "")
        size = stated_size(labelme.get("imageWidth"), labelme.get("imageHeight"))
        sample, objects = Annotated(image, size=size), dict[object, Instance]()
        for number, shape in enumerate(labelme["shapes"]):
            name = class_name(shape["label"])
            kind, where = shape.get("shape_type") or "polygon", f"{path}, shape {number + 1}"
            if not (outline := _labelme_outline(kind, shape, size)):
                self.files.leave_out(where, f"This {kind} has no area.")
            elif self.needs_outlines:
                objects[number] = Instance(name, _box_of(outline), outline=outline)
            elif name in (IGNORED, BACKGROUND):
                self.files.leave_out(where, f"The label {name} does not mark an object.")
            else:
                # Shapes that have the same label and `group_id` are the parts of one object.
                group = shape.get("group_id")
                key, box = number if group is None else (name, group), _box_of(outline)
                if key in objects:
                    box = box_around(as_points(box + objects[key].box))
                objects[key] = Instance(name, box, is_difficult=is_set(shape.get("difficult")))
        for instance in objects.values():
            self.add(sample, instance)
        return [sample]


def _labelme_outline(kind: str, shape: Any, size: tuple[float, float] | None) -> Outline:
    """Return the outline of a shape. The outline of a point or a line is empty."""
    if kind in ("point", "points", "line", "linestrip"):
        return []
    points = as_points(shape["points"])
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return [points] if len(points) > 2 else []
    if kind == "rectangle":
        x1, y1, x2, y2 = box_around(points)
        return [as_points([x1, y1, x2, y1, x2, y2, x1, y2])]
    if kind == "circle":
        centre, on_edge = points
        return [(centre + np.linalg.norm(on_edge - centre) * _CIRCLE).clip(0, size)]
    if kind == "mask" and size and size[0] * size[1] <= MAX_MEGAPIXELS * 1e6:
        # The shape contains a PNG of the pixels inside its bounding box.
        part = decoded(base64.b64decode(shape["mask"]))[0].shown() > 0
        left, top = points.min(axis=0).astype(int).tolist()
        rows, columns = np.nonzero(part) + np.array([[top], [left]])
        whole = np.zeros((int(size[1]), int(size[0])), np.uint8, order="F")
        is_inside = (rows >= 0) & (rows < size[1]) & (columns >= 0) & (columns < size[0])
        whole[rows[is_inside], columns[is_inside]] = 1
        return dict(coco_mask.encode(whole))
    raise ValueError(f"a shape of the type {kind!r:.40} cannot be placed on the image")
