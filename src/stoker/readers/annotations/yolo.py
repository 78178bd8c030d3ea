"""Read YOLO's format: `data.yaml`, and a text file of boxes or polygons for each image."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from stoker.core.console import as_command, say
from stoker.core.errors import UserError, some_of
from stoker.images.stated_size import FRACTIONS
from stoker.readers.annotations.image_index import images_under, listed_splits
from stoker.readers.annotations.objects import (
    Annotated,
    Format,
    Instance,
    as_points,
    box_around,
    class_name,
    with_suffix,
)
from stoker.readers.tables.rows import first_bytes, read_text
from stoker.samples.hold_out import split_named

_IMAGE_FOLDERS = ("images", "jpegimages")
_NULLS = ("", "~", "null")
_NAME_SUFFIXES = (".names", ".labels")
# A coordinate above this limit is in pixels, and is not a fraction that overshoots an edge.
_MAX_FRACTION = 1.5


class Yolo(Format):
    """YOLO's format, in the layouts of Ultralytics, Roboflow and Darknet."""

    title = "YOLO's format"
    # The contents of `data.yaml`, and its path. Darknet's layout has no such file.
    settings: dict[str, Any]
    yaml_path: Path | None = None
    # The name of each class number. It is empty if no file names the classes.
    names: dict[int, str]

    def find(self, paths: list[Path]) -> list[Path]:
        return self._dataset_yamls(paths) or [
            *filter(None, map(self._label_file, self.index.images))
        ]

    def splits(self, found: list[Path]) -> dict[str, list[Annotated]]:
        self.settings, self.names = {}, {}
        if found[0].suffix.lower() != ".txt":
            if found[1:]:
                raise UserError(
                    f"{some_of(found)} each describe a YOLO dataset. Choose one, as with "
                    f"{as_command([f'data.root={found[0]}'])}"
                )
            self.yaml_path = found[0]
            self._read_yaml(found[0])
        if not self.names:
            self._find_names()
        self.category_ids = {name: number for number, name in sorted(self.names.items())}
        images = self._listed_images() or self._images_by_folder()
        if self.files.model:
            images = {"test": images.get("test") or [p for own in images.values() for p in own]}
        splits = {}
        for split, own in images.items():
            labels = {image: self._label_file(image) for image in own}
            if any(labels.values()):
                splits[split] = self._read_split(split, labels)
            elif split == "train" or self.files.model:
                raise UserError(
                    f"No image such as {own[0]} has a label file. YOLO's labels for images/1.jpg "
                    "are in labels/1.txt, or beside the image."
                )
            else:
                self.files.leave_out(own[0].parent, f"No image of `{split}` has a label file.")
        if not self.names:
            self.category_ids = dict(sorted(self.category_ids.items(), key=lambda item: item[1]))
        return splits

    def _dataset_yamls(self, paths: list[Path]) -> list[Path]:
        """Return the YAML files that describe a dataset. Those nearest the root are preferred."""
        yamls = [*filter(self._describes_dataset, with_suffix(paths, ".yaml", ".yml"))]
        depth = min((len(path.parts) for path in yamls), default=0)
        yamls = [path for path in yamls if len(path.parts) == depth]
        return [path for path in yamls if path.stem.lower() == "data"] or yamls

    def _describes_dataset(self, path: Path) -> bool:
        if path == self.files.root or path.stem.lower() == "data":
            return True
        text = first_bytes(path, -1).replace(b"\0", b"")
        return all(key in text for key in (b"names:", b"train:"))

    def _read_yaml(self, path: Path) -> None:
        self.files.take([path])
        with self.parsing(path):
            # This loader keeps every value as text, so that a class called `no` is not False.
            settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
            if not isinstance(settings, dict):
                raise ValueError("it has no keys, such as `train` and `names`")
            self.settings = {key: value for key, value in settings.items() if value not in _NULLS}
            if isinstance(names := self.settings.get("names", []), str):
                raise ValueError("`names` is not a list, such as [cat, dog]")
            pairs = enumerate(names) if isinstance(names, list) else names.items()
            self.names = {int(number): class_name(name) for number, name in pairs}
            if not all(self.names.values()):
                raise ValueError("one of its `names` is empty")
            if self.names and int(self.settings.get("nc", len(names))) != len(names):
                raise ValueError(f"`nc` is {self.settings['nc']}, and it has {len(names)} `names`")

    def _find_names(self) -> None:
        """Read the class names from `classes.txt` or `obj.names`, or from a folder above."""
        files, tree = self.files, self.files.locations.tree
        tops = {files.root if files.root.is_dir() else files.root.parent, self.index.top}
        paths = sorted({Path(path) for top in tops for path in tree.files_under(top)})
        lists = [p for p in paths if p.name.lower() == "classes.txt" or p.suffix in _NAME_SUFFIXES]
        names = [[*map(class_name, read_text(path).rstrip().splitlines())] for path in lists]
        for path, own in zip(lists, names, strict=True):
            if own != names[0]:
                raise UserError(f"{lists[0]} and {path} list different classes. Make them agree.")
        files.take(lists)
        # The root may be one split of a dataset, such as `valid` or `images/val`.
        is_split = not self.yaml_path and any(map(split_named, files.root.parts[-2:]))
        above = (Path(p) for folder in files.root.parents[:2] for p in tree.files(folder))
        if lists:
            self.names = dict(enumerate(names[0]))
        elif is_split and len(yamls := self._dataset_yamls([*above])) == 1:
            self._read_yaml(yamls[0])
            say("classes", f"read from {yamls[0]}")
        else:
            say("classes", "no data.yaml or classes.txt has names, so the classes are numbers")

    def _listed_images(self) -> dict[str, list[Path]]:
        """Return the images of each split that `data.yaml` lists."""
        splits: dict[str, list[Path]] = defaultdict(list)
        if not self.yaml_path or "train" not in self.settings:
            return {}
        for key, entries in self.settings.items():
            if not (split := split_named(key, exactly=True)):
                continue
            for entry in entries if isinstance(entries, list) else [entries]:
                with self.parsing(self.yaml_path):
                    place = self._located(entry, self.yaml_path.parent)
                if images := place and self._images_in(place):
                    splits[split] += images
                elif split == "train" and not self.files.model:
                    raise UserError(
                        f"{self.yaml_path} has `{key}: {entry}`, where there are no images. Write "
                        f"a path that is relative to {self.yaml_path.parent}."
                    )
                else:
                    self.files.leave_out(f"{self.yaml_path}, {key}: {entry}", "It has no images.")
        for split in ("val", "test"):
            if split in splits and splits[split] == splits.get("train"):
                say(
                    "splits",
                    f"{self.yaml_path.name} repeats `train` as `{split}`, which is dropped",
                )
                del splits[split]
        return {split: splits[split] for split in ("train", "val", "test") if split in splits}

    def _located(self, entry: str, folder: Path) -> Path | None:
        """Return the folder or list file that an entry of `data.yaml` refers to."""
        base = PurePosixPath(self.settings.get("path", "").replace("\\", "/"))
        named = base / entry.replace("\\", "/")
        # Roboflow writes `../train/images` for a folder that is beside `data.yaml`.
        places = [folder.joinpath(*named.parts[1:])] if named.parts[:1] == ("..",) else []
        places.append(folder / named)
        # The path may be from another machine, so try its endings. `test/images` is kept whole.
        shortest = 2 if split_named(named.parent.name) else 1
        for start in range(len(named.parts) - shortest + 1):
            places += [top.joinpath(*named.parts[start:]) for top in (folder, self.index.top)]
        return next((Path(os.path.normpath(p)) for p in places if os.path.exists(p)), None)

    def _images_in(self, place: Path) -> list[Path]:
        """Return the images under a folder, or the images that a file such as `train.txt` lists."""
        if place.is_dir():
            return images_under(self.files, self.files.place(place, "data.root"))
        images = []
        self.files.take([place])
        for line in filter(None, map(str.strip, read_text(place).splitlines())):
            with self.files.reading(f"{place}: {line}"):
                is_there = os.path.isfile(stated := place.parent / line)
                images.append(
                    Path(os.path.normpath(stated)) if is_there else self.index.find(line, place)
                )
        return images

    def _images_by_folder(self) -> dict[str, list[Path]]:
        """Return the images of each split that the names of folders or Darknet's lists give."""
        files, top = self.files, self.index.top
        listed = listed_splits(files, self.index.stems, "Main")
        images = [image for image in self.index.images if not listed or image.stem in listed]
        return files.by_split(
            images, lambda p: listed.get(p.stem) or files.split_of(p.parent, top), "images"
        )

    def _label_file(self, image: Path) -> Path | None:
        """Return an image's label file, which is in `labels/` for an image in `images/`."""
        if image.parent not in self._label_files:
            self._label_files[image.parent] = self._label_files_for(image.parent)
        return self._label_files[image.parent].get(image.stem)

    @cached_property
    def _label_files(self) -> dict[Path, dict[str, Path]]:
        """The label files of each folder of images that has been looked at, by stem."""
        return {}

    def _label_files_for(self, images: Path) -> dict[str, Path]:
        parts, folders = images.parts, [images]
        if places := [at for at, part in enumerate(parts) if part.lower() in _IMAGE_FOLDERS]:
            above, below = parts[: places[-1]], parts[places[-1] + 1 :]
            folders += [Path(*above, name, *below) for name in ("Labels", "labels")]
        if self.index.top != self.files.root and images.is_relative_to(self.index.top):
            # `data.image_dir` names images that are apart from their labels.
            inner = images.relative_to(self.index.top)
            folders = [self.files.root / inner, self.files.root / "labels" / inner, *folders]
        tree = self.files.locations.tree
        paths = [Path(path) for each in folders if each.is_dir() for path in tree.files(each)]
        return {path.stem: path for path in with_suffix(paths, ".txt")}

    def _read_split(self, split: str, labels: dict[Path, Path | None]) -> list[Annotated]:
        self.files.take([*labels, *filter(None, labels.values())])
        if missing := [image for image, label in labels.items() if not label]:
            say("labels", f"{len(missing):,} {split} images have no label file, and so no objects")
        samples = []
        for image, label in labels.items():
            sample = Annotated(image, size=FRACTIONS)
            with self.files.reading(label):
                if label:
                    self._read_labels(label, sample)
                samples.append(sample)
        return samples

    def _read_labels(self, path: Path, sample: Annotated) -> None:
        with self.parsing(path):
            for number, line in enumerate(read_text(path).splitlines(), 1):
                try:
                    if words := line.split():
                        self.add(sample, self._instance([*map(float, words)]))
                except ValueError as error:
                    raise ValueError(f"in line {number}, {error}") from error

    def _instance(self, row: list[float]) -> Instance:
        """Convert a row, which is a class number followed by a box or by a polygon's points."""
        if "kpt_shape" in self.settings:
            row = row[:5]
        if len(row) < 5 or not len(row) % 2:
            raise ValueError(
                f"there are {len(row)} numbers, and not a class followed by `x y width height` or "
                "by a polygon's points"
            )
        if not all(abs(value) <= _MAX_FRACTION for value in row[1:]):
            raise ValueError("the coordinates are not fractions of the image's width and height")
        if not row[0].is_integer() or row[0] < 0 or (self.names and row[0] not in self.names):
            known = f"one of the {len(self.names)} named classes, from 0" if self.names else "valid"
            raise ValueError(f"the class {row[0]:g} is not {known}")
        name = self.names.get(int(row[0]), str(int(row[0])))
        self.category_ids.setdefault(name, int(row[0]))
        if len(row) == 5:
            x, y, width, height = row[1:]
            return Instance(name, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
        points = as_points(row[1:])
        return Instance(name, box_around(points), outline=[points] if self.needs_outlines else None)
