"""The field of boxes: any number for each sample's image, each with a class."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from stoker.errors import UserError
from stoker.fields.field import StoredValues
from stoker.fields.labels import as_label, listed, numbered
from stoker.fields.spatial import Spatial
from stoker.images.geometry import Geometry
from stoker.images.libraries import Regions
from stoker.loading.cache import build_in_memory
from stoker.loading.host import Host
from stoker.loading.settings import Workload

Target = dict[str, torch.Tensor]
_SLACK = 1.0  # Tools that count from 1, or that round, overshoot an edge by so many pixels.
# For each EXIF orientation: whether x and y swap, and then whether each is mirrored.
_TURNS = {
    2: (0, 1, 0),
    3: (0, 1, 1),
    4: (0, 0, 1),
    5: (1, 0, 0),
    6: (1, 1, 0),
    7: (1, 1, 1),
    8: (1, 0, 1),
}


class Boxes(Spatial):
    """Rows of x1, y1, x2, y2 in the pixels of the image's file, and a label for each row.

    A batch is a list of `boxes` and `labels`, as torchvision's detectors take. Whole numbers stay
    as they are. Names are numbered from 1 in the order of `classes`, as 0 is the background.
    """

    def __init__(
        self, boxes: Iterable[Any], labels: Iterable[Any], classes: Sequence[Any] | None = None
    ) -> None:
        self.boxes, names = [*map(_as_rows, boxes)], [*map(listed, labels)]
        super().__init__(range(len(self.boxes)))
        if len(names) != len(self.boxes):
            raise UserError(f"Boxes is given {len(self):,} samples, and labels for {len(names):,}.")
        self.classes: list[str] = []
        if classes is not None or not all(isinstance(name, int) for own in names for name in own):
            names = [
                [as_label("Boxes", row, name) for name in own] for row, own in enumerate(names)
            ]
            flat = [name for own in names for name in own]
            self.classes = [
                *numbered("Boxes", flat, classes or ([*{*flat}] if len({*flat}) < 2 else None))
            ]
            numbers = {name: number for number, name in enumerate(self.classes, 1)}
            names = [[numbers[name] for name in own] for own in names]
        self.labels = names

    def check(self, images: list[str]) -> None:
        for image, boxes, labels, frame in zip(
            images, self.boxes, self.labels, self.frames, strict=True
        ):
            if boxes is None or len(boxes) != len(labels):
                raise UserError(
                    f"The boxes of {image} need rows of x1, y1, x2, y2, and one label for each row."
                )
            height, width, orientation = frame.tolist()
            inside = boxes.clip(0, [width, height] * 2)
            is_sound = (np.abs(boxes - inside) <= _SLACK).all(axis=1) & (
                inside[:, 2:] > inside[:, :2]
            ).all(axis=1)
            if not is_sound.all():
                turned = ", before its EXIF orientation turns it" if orientation > 4 else ""
                raise UserError(
                    f"The box {boxes[is_sound.argmin()].tolist()} of {image} is empty or lies "
                    f"outside it, which is {width} x {height}{turned}. Give x1, y1, x2, y2 in "
                    "those pixels, or leave the box out."
                )

    def read(self, source: int) -> np.ndarray:
        """Each box in shares of the upright image, and then its label."""
        height, width, orientation = self.frames[source].tolist()
        corners = (self.boxes[source].reshape(-1, 2, 2) / [width, height]).clip(0, 1)
        swaps, *mirrors = _TURNS.get(orientation, (0, 0, 0))
        corners = corners[..., ::-1] if swaps else corners
        corners = np.sort(np.where(mirrors, 1 - corners, corners), axis=1)
        return np.column_stack([corners.reshape(-1, 4), self.labels[source]])

    def store(self, cache_dir: Path) -> None:
        """They are few, so they stay in memory: in one array, which no forked worker copies."""
        self.entry = entry = build_in_memory(map(self.read, self.sources), {})
        digests = (xxh3_64_intdigest(entry[row].tobytes()) for row in self.sources)
        self._digests, self.boxes, self.labels = np.fromiter(digests, np.uint64), [], []

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 0)

    def under(self, values: StoredValues, geometry: Geometry) -> list[Target]:
        stored = [*values]
        owners, rows = (
            np.repeat(np.arange(len(stored)), [*map(len, stored)]),
            np.concatenate(stored),
        )
        boxes, is_kept = geometry.boxes(rows[:, :4], owners)
        edges = np.searchsorted(owners[is_kept], np.arange(1, len(stored)))
        parts = (np.split(column[is_kept], edges) for column in (boxes, rows[:, 4]))
        return [*map(_target, *parts)]

    def add_to(
        self, regions: Regions, value: np.ndarray, shape: tuple[int, ...]
    ) -> Callable[[Regions], Target]:
        keys = range(len(regions.boxes), len(regions.boxes) + len(value))
        regions.boxes.update(zip(keys, value[:, :4] * ([shape[1], shape[0]] * 2), strict=True))

        def found(transformed: Regions) -> Target:
            kept = [place for place, key in enumerate(keys) if key in transformed.boxes]
            return _target([transformed.boxes[keys[place]] for place in kept], value[kept, 4])

        return found

    def collate(self, transformed: list[Target]) -> list[Target]:
        return transformed


def _as_rows(boxes: Any) -> Any:
    """None if they are no rows of four numbers."""
    try:
        rows = np.array(listed(boxes), np.float64)
    except (TypeError, ValueError):
        return None
    return rows.reshape(-1, 4) if not rows.size or rows.shape[1:] == (4,) else None


def _target(boxes: Any, labels: np.ndarray) -> Target:
    rows = np.array(boxes, np.float32).reshape(-1, 4)
    return {"boxes": torch.from_numpy(rows), "labels": torch.from_numpy(labels.astype(np.int64))}
