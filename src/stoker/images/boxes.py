"""The field of boxes: any number for each sample's image, each with a class."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from stoker.cache.cache import Cache
from stoker.cache.entries import build_in_memory
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.host import Host
from stoker.images.compiled.calls import Drawn
from stoker.images.decode import TURNS
from stoker.images.libraries import Regions, is_visible
from stoker.images.spatial import Grid, Spatial
from stoker.images.stated_size import FRACTIONS, grid_of
from stoker.samples.field import StoredValues, Workload
from stoker.samples.labels import Vocabulary, as_label, listed

Target = dict[str, torch.Tensor]
# Tools that count from 1, or that round, overshoot an edge by up to this many pixels.
_ROUNDING = 1.0
# A box that was dragged past an edge by up to this fraction of the image's side is clipped.
_OVERSHOOT = 0.05


class Boxes(Spatial):
    """A field of bounding boxes on the sample's image, each with a class.

    A batch is a list of dicts of `boxes` and `labels`, as torchvision's detectors take.

    Args:
        boxes: For each sample, rows of x1, y1, x2, y2 in the pixels of the upright image.
        labels: For each sample, a label for each box. Integers are kept. Names are numbered from
            1, because 0 is the background.
        classes: The order in which names are numbered. By default they are sorted.
        sizes: For each sample, the width and height that its annotation states, or None. Boxes are
            scaled from that size to the image's. With (1, 1), the coordinates are fractions of the
            image's sides, as in YOLO.
        grid: Pass "stored" if the boxes ignore the EXIF orientation of their images. Any size other
            than (1, 1) is then ignored.

    Example:
        >>> fields.Boxes([[[10, 20, 50, 80]], []], [["cat"], []])
    """

    is_boxes = True

    def __init__(
        self,
        boxes: Iterable[Any],
        labels: Iterable[Any],
        classes: Sequence[Any] | None = None,
        sizes: Iterable[Sequence[float] | None] | None = None,
        grid: Grid = "upright",
    ) -> None:
        self.boxes, names = [*map(_as_rows, boxes)], [*map(listed, labels)]
        self.sizes, self.grid = [None] * len(self.boxes) if sizes is None else [*sizes], grid
        if len(self.sizes) != len(self.boxes):
            raise UserError(f"Boxes is given {len(self.boxes):,} samples, and other `sizes`.")
        super().__init__(range(len(self.boxes)))
        if len(names) != len(self.boxes):
            raise UserError(f"Boxes is given {len(self):,} samples, and labels for {len(names):,}.")
        self.classes: list[str] = []
        if classes is not None or not all(isinstance(name, int) for own in names for name in own):
            names = [
                [as_label("Boxes", row, name) for name in own] for row, own in enumerate(names)
            ]
            flat = [name for own in names for name in own]
            # Detection, unlike classification, makes sense with one class.
            order = classes or ([*{*flat}] if len({*flat}) < 2 else None)
            self.classes = Vocabulary.for_field("Boxes", flat, order).names
            numbers = {name: number for number, name in enumerate(self.classes, 1)}
            names = [[numbers[name] for name in own] for own in names]
        self.labels = names

    def check(self, images: list[str]) -> None:
        """Find the size that each sample's boxes refer to, and refuse boxes outside that size."""
        # An unreadable image is reported by its own field.
        for row in np.flatnonzero(self.frames[:, 0] == 0).tolist():
            self.boxes[row], self.labels[row], self.sizes[row] = np.empty((0, 4)), [], None
        frames = self.frames.tolist()
        grids = [
            grid_of(frames[r], self.sizes[r], self.grid, name) for r, name in enumerate(images)
        ]
        self._grids, clipped, scaled = np.array(grids), list[str](), list[str]()
        for row, (image, boxes, labels, (width, height, turn)) in enumerate(
            zip(images, self.boxes, self.labels, grids, strict=True)
        ):
            if boxes is None or len(boxes) != len(labels):
                raise UserError(
                    f"The boxes of {image} need rows of x1, y1, x2, y2, and one label for each row."
                )
            rows, columns, orientation = frames[row]
            if (width, height) == FRACTIONS:
                is_swapped = orientation > 4 and turn == 1
                width, height = (rows, columns) if is_swapped else (columns, rows)
                boxes = boxes * ([width, height] * 2)
            elif boxes.size and np.abs(boxes).max() < 1.1 and (boxes % 1).any():
                raise UserError(
                    f"The coordinates of the boxes of {image}, such as {boxes[0].tolist()}, are "
                    "all between 0 and 1. Give pixels: multiply them by the width and the height."
                )
            sides = np.array([width, height] * 2)
            inside = boxes.clip(0, sides)
            overshoot = np.abs(boxes - inside)
            is_sound = (overshoot <= np.maximum(_ROUNDING, _OVERSHOOT * sides)).all(axis=1)
            is_sound &= (inside[:, 2:] > inside[:, :2]).all(axis=1)
            if not is_sound.all():
                raise UserError(
                    f"The box {boxes[is_sound.argmin()].tolist()} of {image} is empty or lies "
                    f"outside it, which is {width:g} x {height:g}. Give x1, y1, x2, y2 in those "
                    "pixels, or leave the box out."
                )
            clipped += [image] * int((overshoot > _ROUNDING).any(axis=1).sum())
            if {width, height} != {rows, columns}:
                scaled.append(image)
        if clipped:
            say("boxes", f"{len(clipped):,} overshoot their image and are clipped: {clipped[0]}")
        if scaled:
            say("boxes", f"those of {len(scaled):,} images are scaled to fit, as for {scaled[0]}")

    def read(self, source: int) -> np.ndarray:
        """Return each box in fractions of the upright image, followed by its label."""
        fractions = self._as_fractions(source, self.boxes[source]).clip(0, 1)
        return np.column_stack([fractions, self.labels[source]])

    def upright(self, row: int, boxes: Any = None) -> np.ndarray:
        """Return a sample's boxes in the pixels of its original image, as a viewer shows it.

        Args:
            row: The index of the sample, as in `batch["index"]`.
            boxes: Other boxes of the same annotation, such as crowds, to convert in place of the
                sample's own. These boxes are not clipped to the image.

        Returns:
            Rows of x1, y1, x2, y2.

        Example:
            >>> samples.fields["targets"].upright(0, [each.box for each in annotated.objects])
        """
        source = int(self.source_rows(row))
        fractions = (
            self.stored(source)[:, :4] if boxes is None else self._as_fractions(source, boxes)
        )
        height, width, orientation = self.frames[source].tolist()
        # Rounding undoes the error of dividing by a side and multiplying by it again.
        return (
            fractions * ([height, width] * 2 if orientation > 4 else [width, height] * 2)
        ).round(8)

    def _as_fractions(self, source: int, boxes: Any) -> np.ndarray:
        """Convert boxes from the annotation's pixels to fractions of the upright image."""
        width, height, orientation = self._grids[source].tolist()
        corners = np.reshape(boxes, (-1, 2, 2)) / [width, height]
        swaps, *mirrors = TURNS.get(int(orientation), (0, 0, 0))
        corners = corners[..., ::-1] if swaps else corners
        return np.sort(np.where(mirrors, 1 - corners, corners), axis=1).reshape(-1, 4)

    def store(self, cache: Cache) -> None:
        """Keep the boxes in memory as one array, which forked workers do not copy."""
        self.entry = entry = build_in_memory(map(self.read, self.sources), {})
        digests = (xxh3_64_intdigest(entry[row].tobytes()) for row in self.sources)
        self._digests = np.fromiter(digests, np.uint64)
        self.boxes, self.labels, self.sizes = [], [], []

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 0)

    def apply_geometry(self, values: StoredValues, drawn: Drawn) -> list[Target]:
        stored = [*values]
        owners, rows = (
            np.repeat(np.arange(len(stored)), [*map(len, stored)]),
            np.concatenate(stored),
        )
        boxes, whole = drawn.boxes(
            rows[:, :4] * drawn.images.table[owners][:, [2, 1, 2, 1]], owners
        )
        is_kept = is_visible(boxes, whole)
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
    """Return the boxes as an array, or None if they are not rows of four numbers."""
    try:
        rows = np.array(listed(boxes), np.float64)
    except (TypeError, ValueError):
        return None
    return rows.reshape(-1, 4) if not rows.size or rows.shape[1:] == (4,) else None


def _target(boxes: Any, labels: np.ndarray) -> Target:
    rows = np.array(boxes, np.float32).reshape(-1, 4)
    return {"boxes": torch.from_numpy(rows), "labels": torch.from_numpy(labels.astype(np.int64))}
