"""Read boxes from Pascal VOC's XML, or from COCO's JSON."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from stoker.core.errors import UserError
from stoker.images.decode import is_image
from stoker.readers.annotations.image_index import ImageIndex, listed_splits
from stoker.readers.data_files import DataFiles

_WRONG_STRUCTURE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class Instance(NamedTuple):
    """An annotated object. Its box is x1, y1, x2, y2, and its area is the one that COCO states."""

    name: str
    box: list[float]
    area: float | None = None
    is_crowd: bool = False
    is_difficult: bool = False


@dataclass
class Annotated:
    """An image with all of its annotated objects, including those that scoring ignores."""

    image: Path
    objects: list[Instance] = field(default_factory=list)
    # The width and height that the annotation states, if it states any.
    size: tuple[float, float] | None = None
    image_id: int | str | None = None

    @property
    def boxes(self) -> list[list[float]]:
        """The boxes to train on, which are those of all objects except crowds."""
        return [each.box for each in self.objects if not each.is_crowd]

    @property
    def names(self) -> list[str]:
        """The class name of each of `boxes`."""
        return [each.name for each in self.objects if not each.is_crowd]


class BoxFiles:
    """A reader of bounding boxes in Pascal VOC's XML or COCO's JSON.

    After `splits` has read a COCO file, `category_ids` has the COCO id of each class name.

    Args:
        files: The files under `data.root`.
        image_dir: The folder of the images, or None if they are under the root.

    Example:
        >>> for sample in BoxFiles(files, image_dir=None).splits()["train"]:
        ...     print(sample.image, sample.boxes, sample.names)
    """

    def __init__(self, files: DataFiles, image_dir: str | None) -> None:
        self.files, self.category_ids = files, dict[str, int]()
        beside = files.root.parent if files.root.suffix == ".json" else files.root
        self.image_top = files.place(image_dir or beside, "data.image_dir")
        self.images = [path for path in files.under(self.image_top) if is_image(str(path))]
        self.index = ImageIndex(files, self.image_top, self.images)

    def splits(self) -> dict[str, list[Annotated]]:
        """Return each split's images with their boxes. Images to predict on have no boxes."""
        files, paths = self.files, self.files.under()
        if not files.needs_labels:
            images = files.by_split(self.images, files.split_of, "images")["test"]
            return {"test": [*map(Annotated, images)]}
        if xmls := [path for path in paths if path.suffix.lower() == ".xml"]:
            listed = listed_splits(files, paths, "Main")
            xmls = [path for path in xmls if not listed or path.stem in listed]
            found = files.by_split(
                xmls, lambda xml: listed.get(xml.stem) or files.split_of(xml.parent), "XML files"
            )
            return {
                split: self._read(split_xmls, lambda xml: [self._voc(xml)])
                for split, split_xmls in found.items()
            }
        jsons = [path for path in paths if path.suffix.lower() == ".json"]
        jsons = [path for path in jsons if path.name.startswith("instances")] or jsons
        found = files.by_split(jsons, files.split_of, "Pascal VOC's XML or COCO's JSON")
        return {split: self._read(split_jsons, self._coco) for split, split_jsons in found.items()}

    def _read(self, paths: list[Path], read: Callable[[Path], list[Annotated]]) -> list[Annotated]:
        samples = []
        for path in paths:
            with self.files.reading(path):
                samples += read(path)
        return samples

    def _voc(self, path: Path) -> Annotated:
        with _reading(path, "Pascal VOC's XML"):
            root = ElementTree.parse(path).getroot()
            # Files are often renamed after they are annotated, so prefer the XML file's name to the
            # name stated inside it.
            is_renamed, stated = (
                path.stem in self.index.stems,
                root.findtext("filename", "").strip(),
            )
            name = (
                path.stem + (Path(stated).suffix or ".jpg") if is_renamed else stated or path.name
            )
            image = self.index.find(name, path, is_second_choice=not is_renamed)
            size = _size(root.findtext("size/width"), root.findtext("size/height"))
            sample = Annotated(image, size=size)
            for each in root.findall("object"):
                sides = (
                    each.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")
                )
                box = [float(side or "") for side in sides]
                name, difficult = each.findtext("name", "").strip(), each.findtext("difficult")
                self._add(sample, Instance(name, box, is_difficult=_is_set(difficult)))
        return sample

    def _coco(self, path: Path) -> list[Annotated]:
        with _reading(path, "COCO's JSON"):
            coco = json.loads(path.read_bytes())
            names = {
                c["id"]: "" if c["name"] is None else str(c["name"]) for c in coco["categories"]
            }
            self.category_ids = {name: number for number, name in names.items()} | self.category_ids
            samples = {
                image["id"]: Annotated(
                    self.index.find(image["file_name"], path),
                    size=_size(image.get("width"), image.get("height")),
                    image_id=image["id"],
                )
                for image in coco["images"]
            }
            if len(samples) < len(coco["images"]):
                raise ValueError("two of its images have the same id")
            for each in coco["annotations"]:
                sample, (x, y, width, height) = samples[each["image_id"]], map(float, each["bbox"])
                name, box = names[each["category_id"]], [x, y, x + width, y + height]
                self._add(
                    sample, Instance(name, box, each.get("area"), _is_set(each.get("iscrowd")))
                )
        return [*samples.values()]

    def _add(self, sample: Annotated, instance: Instance) -> None:
        name, box = instance[:2]
        if not name:
            raise ValueError(f"the box {box} has no name")
        # An annotation tool writes an empty box for a click without a drag.
        if box[0] == box[2] or box[1] == box[3]:
            self.files.leave_out(f"{sample.image}, box {box}", "A box needs an area.")
        else:
            sample.objects.append(instance)


def _size(width: str | float | None, height: str | float | None) -> tuple[float, float] | None:
    sides = [float(str(side or 0).strip() or 0) for side in (width, height)]
    return (sides[0], sides[1]) if all(sides) else None


def _is_set(flag: object) -> bool:
    """Read a flag that tools write as a number, as a Boolean, or as the text of either."""
    text = str(flag or "").strip().lower()
    if text not in ("", "0", "0.0", "false", "1", "1.0", "true"):
        raise ValueError(f"{flag!r:.40} is neither 0 nor 1")
    return text in ("1", "1.0", "true")


@contextmanager
def _reading(path: Path, form: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ElementTree.ParseError, RecursionError, *_WRONG_STRUCTURE) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        if isinstance(error, RecursionError):
            cause = "it is nested too deeply"
        elif isinstance(error, TypeError | AttributeError):
            cause = f"one of its values has the wrong type ({error})"
        raise UserError(f"{path} cannot be read as {form}: {cause}. Fix or remove it.") from error
