"""The objects that are annotated on an image, and the base of the formats that list them."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import yaml

from stoker.core.errors import Unreadable, UserError
from stoker.images.shapes import Outline
from stoker.readers.annotations.image_index import ImageIndex
from stoker.readers.data_files import DataFiles
from stoker.samples.labels import one_spelling

_WRONG_SYNTAX = (ElementTree.ParseError, yaml.YAMLError, Unreadable, RecursionError)
_WRONG_STRUCTURE = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
# No image is this large. The time to rasterise a polygon grows with its coordinates.
_MAX_COORDINATE = 1e6


class Instance(NamedTuple):
    """An annotated object."""

    name: str
    # x1, y1, x2, y2 on an image of the size that the annotation states.
    box: list[float]
    # The area that COCO states.
    area: float | None = None
    is_crowd: bool = False
    is_difficult: bool = False
    # Outlines are read only for segmentation.
    outline: Outline | None = None


@dataclass
class Annotated:
    """An image with all of its annotated objects, including those that scoring ignores."""

    image: Path
    objects: list[Instance] = field(default_factory=list)
    # The width and height that the annotation states, if it states any. YOLO's is (1, 1).
    size: tuple[float, float] | None = None
    # COCO's id of the image.
    image_id: int | str | None = None

    @property
    def boxes(self) -> list[list[float]]:
        """The boxes to train on, which are those of all objects except crowds."""
        return [each.box for each in self.objects if not each.is_crowd]

    @property
    def names(self) -> list[str]:
        """The class name of each of `boxes`."""
        return [each.name for each in self.objects if not each.is_crowd]


class Format:
    """The reader of one annotation format. It serves both detection and segmentation."""

    # What to call the format in a message.
    title: str
    # True if the order of the objects in a file says which object is in front.
    has_depth_order = False

    def __init__(self, files: DataFiles, index: ImageIndex, needs_outlines: bool) -> None:
        self.files, self.index, self.needs_outlines = files, index, needs_outlines
        # The class names that the annotations declare, in order, each with its id in the files.
        self.category_ids: dict[str, int] = {}

    def find(self, paths: list[Path]) -> list[Path]:
        """Return the files of this format among `paths`, or no files if the data has another."""
        raise NotImplementedError

    def splits(self, found: list[Path]) -> dict[str, list[Annotated]]:
        """Read the files that `find` returned."""
        raise NotImplementedError

    def read_each(
        self, paths: Iterable[Path], read: Callable[[Path], list[Annotated]]
    ) -> list[Annotated]:
        """Call `read` on each file. With `data.on_error=skip`, a bad file is skipped."""
        samples = []
        for path in paths:
            with self.files.reading(path), self.parsing(path):
                samples += read(path)
        return samples

    def add(self, sample: Annotated, instance: Instance) -> None:
        """Add an object to a sample, or record that the object is left out."""
        box = instance.box
        if not instance.name:
            raise ValueError(f"the box {box} has no name")
        # An annotation tool writes an empty box for a click without a drag.
        if (box[0] == box[2] or box[1] == box[3]) and not instance.outline:
            self.files.leave_out(f"{sample.image}, box {box}", "A box needs an area.")
        else:
            sample.objects.append(instance)

    @contextmanager
    def parsing(self, path: Path) -> Iterator[None]:
        """Convert the errors of parsing a file to a `UserError` that names the file."""
        try:
            yield
        except (OSError, *_WRONG_SYNTAX, *_WRONG_STRUCTURE) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            if isinstance(error, RecursionError):
                cause = "it is nested too deeply"
            elif isinstance(error, UnicodeError):
                cause = "it is not UTF-8 text"
            elif isinstance(error, TypeError | AttributeError):
                cause = f"one of its values has the wrong type ({error})"
            raise UserError(
                f"{path} cannot be read as {self.title}: {cause}. Fix or remove it."
            ) from error


def with_suffix(paths: list[Path], *suffixes: str) -> list[Path]:
    """Return the paths that have one of these suffixes, in either case."""
    return [path for path in paths if path.suffix.lower() in suffixes]


def read_json(path: Path) -> Any:
    """Parse a JSON file in any Unicode encoding."""
    return json.loads(path.read_bytes())


def class_name(value: object) -> str:
    """Return a class name in one Unicode form and without outer spaces. A null name is empty."""
    return "" if value is None else one_spelling(str(value).strip())


def stated_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Return a width and a height as numbers, or None if either is missing or zero."""
    sides = [float(str(side or 0).strip() or 0) for side in (width, height)]
    return (sides[0], sides[1]) if all(sides) else None


def is_set(flag: object) -> bool:
    """Read a flag that tools write as a number, as a Boolean, or as the text of either."""
    text = str(flag or "").strip().lower()
    if text not in ("", "0", "0.0", "false", "unspecified", "1", "1.0", "true"):
        raise ValueError(f"{flag!r:.40} is neither 0 nor 1")
    return text in ("1", "1.0", "true")


def as_points(coordinates: Any) -> np.ndarray:
    """Return pairs of x and y, or a flat list of them, as an array of shape (N, 2)."""
    values = np.array(coordinates, np.float64)
    if not values.size or values.size % 2 or not (np.abs(values) < _MAX_COORDINATE).all():
        raise ValueError(f"{coordinates!r:.60} is not a list of points on an image")
    return values.reshape(-1, 2)


def box_around(points: np.ndarray) -> list[float]:
    """Return the bounding box of some points, as x1, y1, x2, y2."""
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
