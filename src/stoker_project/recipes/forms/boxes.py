"""Read boxes from Pascal VOC's XML, or from COCO's JSON."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from stoker import UserError
from stoker.images import is_image
from stoker.readers import DataFiles
from stoker_project.recipes.forms.voc_lists import listed_splits


@dataclass
class Annotated:
    """An image, with rows of x1, y1, x2, y2 and the name of each."""

    image: Path
    boxes: list[list[float]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


class BoxFiles:
    """`category_ids` has COCO's number for each name, once `splits` has read any."""

    def __init__(self, files: DataFiles, image_dir: str | None) -> None:
        self.files, self.category_ids = files, dict[str, int]()
        beside = files.root.parent if files.root.suffix == ".json" else files.root
        self.image_top = files.place(image_dir or beside, "data.image_dir")
        self.images = [path for path in files.under(self.image_top) if is_image(str(path))]
        self.by_stem = defaultdict(list)
        for image in self.images:
            self.by_stem[image.stem].append(image)

    def splits(self) -> dict[str, list[Annotated]]:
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
            return {split: [*map(self._voc, own)] for split, own in found.items()}
        jsons = [path for path in paths if path.suffix.lower() == ".json"]
        jsons = [path for path in jsons if path.name.startswith("instances")] or jsons
        found = files.by_split(jsons, files.split_of, "Pascal VOC's XML or COCO's JSON")
        return {
            split: [a for path in own for a in self._coco(path)] for split, own in found.items()
        }

    def _voc(self, path: Path) -> Annotated:
        with _reading(path, "Pascal VOC's XML"):
            root = ElementTree.parse(path).getroot()
            # Files are often renamed after they are annotated, so the XML's own name comes first.
            name = path.name if path.stem in self.by_stem else root.findtext("filename", path.name)
            sample = Annotated(self._image(name, path))
            for each in root.findall("object"):
                sides = (
                    each.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")
                )
                box = [float(side or "") for side in sides]
                self._add(sample, box, each.findtext("name", "").strip())
        return sample

    def _coco(self, path: Path) -> list[Annotated]:
        with _reading(path, "COCO's JSON"):
            coco = json.loads(path.read_bytes())
            names = {
                c["id"]: "" if c["name"] is None else str(c["name"]) for c in coco["categories"]
            }
            self.category_ids = {name: number for number, name in names.items()} | self.category_ids
            samples = {
                i["id"]: Annotated(self._image(i["file_name"], path)) for i in coco["images"]
            }
            if len(samples) < len(coco["images"]):
                raise ValueError("two of its images have the same id")
            for each in coco["annotations"]:
                sample, (x, y, width, height) = samples[each["image_id"]], map(float, each["bbox"])
                if each.get("iscrowd"):
                    self.files.leave_out(f"{sample.image}, box {each['bbox']}", "It is a crowd.")
                else:
                    self._add(sample, [x, y, x + width, y + height], names[each["category_id"]])
        return [*samples.values()]

    def _add(self, sample: Annotated, box: list[float], name: str) -> None:
        if not name:
            raise ValueError(f"the box {box} has no name")
        if box[0] == box[2] or box[1] == box[3]:  # A click that was not dragged.
            self.files.leave_out(f"{sample.image}, box {box}", "A box needs an area.")
        else:
            sample.boxes.append(box)
            sample.names.append(name)

    def _image(self, name: str, annotation: Path) -> Path:
        """Of the images that have this stem, the one that fits the name and the place best."""
        named, split = Path(name.replace("\\", "/")), self.files.split_of(annotation)

        def fit(image: Path) -> tuple[bool, ...]:
            has_name = image.parts[-len(named.parts) :] == named.parts
            is_in_split = self.files.split_of(image.parent, self.image_top) == split
            return has_name, image.parent == annotation.parent, is_in_split

        ranked = sorted(self.by_stem[named.stem], key=fit, reverse=True)
        if not ranked or (ranked[1:] and fit(ranked[0]) == fit(ranked[1])):
            raise UserError(
                f"{annotation} is about the image {named.stem}, and {self.image_top} has "
                f"{'several' if ranked else 'none'} of that name. Pass data.image_dir=FOLDER."
            )
        self.files.take(ranked[:1])
        return ranked[0]


@contextmanager
def _reading(path: Path, form: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ElementTree.ParseError, ValueError, LookupError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} cannot be read as {form}: {cause}. Mend or remove it.") from error
