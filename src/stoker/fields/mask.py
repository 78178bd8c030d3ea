"""The field of masks: a class number for each pixel of a sample's image."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.errors import UserError, some_of
from stoker.fields.field import StoredValues
from stoker.fields.spatial import Spatial
from stoker.images.compiled.one_pass import IGNORE, Located
from stoker.images.decode import Unreadable, explained, look_at, open_image, orientation_of, upright
from stoker.images.geometry import Geometry
from stoker.images.libraries import Regions
from stoker.images.pixels import MAX_MEGAPIXELS
from stoker.loading.cache import Entry
from stoker.loading.host import Host
from stoker.loading.settings import Workload
from stoker.loading.stamps import stamp_of_sources
from stoker.paths import absolute
from stoker.samples.digests import digest_of

Colour = int | Sequence[int]


class Mask(Spatial):
    """A path, encoded bytes, a PIL image or an array of class numbers for each sample.

    A batch has them as NHW int64, in which 255 is padding or a pixel to ignore. For masks that are
    painted in colours or in greys, `palette` lists that of each class, and `void` that of 255.
    """

    entry: Entry

    def __init__(
        self,
        files: Iterable[Any],
        palette: Sequence[Colour] | None = None,
        void: Colour | None = None,
    ) -> None:
        self.items = [
            str(absolute(os.fspath(item))) if isinstance(item, str | os.PathLike) else item
            for item in files
        ]
        super().__init__(range(len(self.items)))
        self.palette, self.void = None if palette is None else [*palette], void
        if self.palette and len(self.palette) > IGNORE:
            raise UserError(f"A mask has at most {IGNORE} classes. Shorten `palette`.")

    def check(self, images: list[str]) -> None:
        lacking = [
            image if item is None else f"{image} ({item} is missing)"
            for image, item in zip(images, self.items, strict=True)
            if item is None or (isinstance(item, str) and not os.path.isfile(item))
        ]
        if lacking:
            raise UserError(
                f"{len(lacking):,} of {len(images):,} images have no mask: {some_of(lacking)}. "
                "Add those, or leave the images out."
            )

    def name(self, source_row: int) -> str | None:
        return item if isinstance(item := self.items[source_row], str) else None

    def read(self, source: int) -> np.ndarray:
        height, width, orientation = self.frames[source].tolist()
        try:
            painted, is_upright = self._decoded(self.items[source])
            mask = self._numbers(painted)
        except Unreadable as error:
            raise UserError(f"The mask {self._named(source)} cannot be used: {error}.") from error
        if not is_upright and mask.shape == (height, width):
            return upright(mask, orientation)
        if mask.shape != ((width, height) if orientation > 4 else (height, width)):
            raise UserError(
                f"The mask {self._named(source)} is {mask.shape[1]} x {mask.shape[0]}, and its "
                f"image is {width} x {height}. Resize it by nearest neighbour, or pair them anew."
            )
        return mask

    def contents(self) -> object:
        items = (np.asarray(i) if isinstance(i, Image.Image) else i for i in self.items)
        return stamp_of_sources(items), digest_of(self.frames), self.palette, self.void

    def store(self, cache_dir: Path) -> None:
        super().store(cache_dir)
        masks = map(self.stored, range(len(self.sources)))
        has_classes = any(((mask != 0) & (mask != IGNORE)).any() for mask in masks)
        if not has_classes and self.palette is None and self.entry.values.any():
            raise UserError(
                f"Masks such as {self._named(0)} hold only 0 and 255, and 255 marks the pixels to "
                "ignore. For a class in white, pass palette=[0, 255]."
            )

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 8 * batch_size * self.batch_pixels)

    def under(self, values: StoredValues, geometry: Geometry) -> torch.Tensor:
        masks = Located.in_cache(self.entry, values.rows)
        assert masks
        return torch.from_numpy(geometry.masks(masks))

    def add_to(
        self, regions: Regions, value: np.ndarray, shape: tuple[int, ...]
    ) -> Callable[[Regions], np.ndarray]:
        place, size = len(regions.masks), (shape[1], shape[0])
        regions.masks.append(
            np.asarray(Image.fromarray(value).resize(size, Image.Resampling.NEAREST))
        )
        return lambda transformed: transformed.masks[place]

    def collate(self, transformed: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.stack(transformed).astype(np.int64))

    def _decoded(self, item: Any) -> tuple[np.ndarray, bool]:
        """HW or HWC, and whether an EXIF orientation of its own has turned it."""
        if isinstance(item, Image.Image):
            return self._pixels_of(item)
        if not isinstance(item, str | bytes):
            return np.asarray(item), False
        with open_image(item) if isinstance(item, str) else io.BytesIO(item) as file, explained():
            return look_at(file, MAX_MEGAPIXELS, self._pixels_of)

    def _pixels_of(self, image: Image.Image) -> tuple[np.ndarray, bool]:
        if image.format in ("JPEG", "MPO"):
            raise Unreadable("it is a JPEG, which blurs class numbers; save the original as PNG")
        is_turned = orientation_of(image) != 1
        image.load()  # Pillow turns a TIFF itself.
        wants_colours = self.palette is not None and image.mode in ("P", "1")
        pixels = np.asarray(image.convert("RGB") if wants_colours else image)
        pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
        return upright(pixels, orientation_of(image)), is_turned

    def _numbers(self, painted: np.ndarray) -> np.ndarray:
        if (
            painted.ndim not in (2, 3)
            or painted.shape[2:] > (4,)
            or painted.dtype.kind not in "biuf"
        ):
            raise Unreadable(f"it is {painted.dtype} {painted.shape}; give a number for each pixel")
        bands = np.atleast_3d(painted)
        if bands.shape[2] in (2, 4):
            if bands[..., -1].min() != bands[..., -1].max():
                raise Unreadable("parts of it are transparent; paint them in a class's colour")
            bands = bands[..., :-1]
        if self.palette is not None:
            return self._looked_up(bands)
        if (bands != bands[..., :1]).any():
            raise Unreadable("it is in colours; pass `palette`, with the colour of each class")
        numbers = bands[..., 0]
        if self.void is not None:
            numbers = np.where(numbers == self.void, np.uint8(IGNORE), numbers)
        if len(wrong := numbers[~((numbers >= 0) & (numbers <= IGNORE) & (numbers % 1 == 0))]):
            raise Unreadable(
                f"it holds {wrong[0]}, and classes go from 0 to 254; list its values as `palette`, "
                "or pass that one as `void`"
            )
        return numbers.astype(np.uint8)

    def _looked_up(self, bands: np.ndarray) -> np.ndarray:
        numbers = np.full(bands.shape[:2], -1, np.int16)
        voids = [] if self.void is None else [(IGNORE, self.void)]
        for number, colour in [*enumerate(self.palette or ()), *voids]:
            numbers[(bands == np.asarray(colour)).all(axis=2)] = number
        if len(unknown := bands[numbers < 0]):
            raise Unreadable(f"its colour {unknown[0].tolist()} is not in `palette`; add it")
        return numbers.astype(np.uint8)
