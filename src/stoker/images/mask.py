"""The field of segmentation masks."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image
from xxhash import xxh3_64_intdigest

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry
from stoker.cache.stamps import stamp_of_sources
from stoker.core import buffers
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.host import Host, node_cores
from stoker.core.parallel import in_parallel
from stoker.core.paths import absolute
from stoker.images import field as image_field
from stoker.images.compiled.calls import Drawn, ImagePointers
from stoker.images.decode import Unreadable, explained, upright
from stoker.images.libraries import Regions
from stoker.images.mask_coding import IGNORE, Census, Coding, Colour, Painted, coding_of, decoded
from stoker.images.shapes import Shapes, resized
from stoker.images.spatial import Grid, Spatial
from stoker.images.stated_size import grid_of
from stoker.samples.field import ImageField, StoredValues, Workload


class Mask(Spatial):
    """A field of segmentation masks: a class for each pixel of the sample's image.

    A batch is an int64 tensor of shape (N, H, W), in which 255 is padding or a pixel to ignore.
    Masks are cached at the size of the cached images. `upright` returns a mask at its full size.

    Args:
        files: For each sample, a path, encoded bytes, a PIL image or an array. The polygons that
            `images_with_masks` returns are also accepted.
        palette: The grey level or the colour of each class, or "numbers" if the values are the
            class numbers. By default, the palette is inferred from the masks.
        void: A value or a colour that marks pixels to ignore.
        grid: Pass "stored" if the masks ignore the EXIF orientation of their images.

    Example:
        >>> fields.Mask(["masks/1.png", "masks/2.png"], palette=[0, 255])
    """

    # The shorter side that larger masks are reduced to in the cache. It is that of the images.
    store_size: int | None = None
    _faults: dict[int, str]
    _summaries: dict[int, tuple[int, int]] | None = None

    def __init__(
        self,
        files: Iterable[Any],
        palette: Sequence[Colour] | Literal["numbers"] | None = None,
        void: Colour | None = None,
        grid: Grid = "upright",
    ) -> None:
        self.items = [
            str(absolute(os.fspath(item))) if isinstance(item, str | os.PathLike) else item
            for item in files
        ]
        super().__init__(range(len(self.items)))
        self.palette = palette if palette is None or isinstance(palette, str) else [*palette]
        self.void, self.grid = void, grid
        self.index_colours: list[list[int]] | None = None
        if isinstance(palette, str) and palette != "numbers":
            raise UserError(f"`palette` is {palette!r}. Give a list of colours, or `numbers`.")
        if self.palette and len(self.palette) > IGNORE:
            raise UserError(f"A mask has at most {IGNORE} classes. Shorten `palette`.")

    def for_checkpoint(self) -> dict[str, Any]:
        known = {"palette": self.palette, "void": self.void, "index_colours": self.index_colours}
        return super().for_checkpoint() | known

    def read_like(self, known: Mapping[str, Any]) -> Self:
        changed = super().read_like(known)
        if self.palette is None:
            changed.palette, changed.index_colours = (
                known.get("palette"),
                known.get("index_colours"),
            )
            changed.void = known.get("void") if self.void is None else self.void
        return changed

    def bind_to_image(self, image: ImageField, cache: Cache) -> Self:
        placed = super().bind_to_image(image, cache)
        if isinstance(image, image_field.Image):
            placed.store_size = image.pixels.store_size
        return placed

    def check(self, images: list[str]) -> None:
        self._images = images

    def faults(self, is_thorough: bool) -> dict[int, str]:
        return self._faults

    def name(self, source_row: int) -> str | None:
        item = self.items[source_row]
        return item.name if isinstance(item, Shapes) else item if isinstance(item, str) else None

    def upright(self, row: int) -> np.ndarray:
        """Read a sample's mask again, at the size of its original image as a viewer shows it.

        Args:
            row: The index of the sample, as in `batch["index"]`.

        Returns:
            A uint8 array of class numbers, of shape (H, W), in which 255 is a pixel to ignore.

        Example:
            >>> samples.fields["mask"].upright(0).shape
            (1024, 2048)
        """
        return self._at_full_size(int(self.source_rows(row)))

    def read(self, source: int) -> np.ndarray:
        """Return a mask at the size of its stored image."""
        mask = self._at_full_size(source)
        if self._summaries is not None:
            self._summaries[source] = _summary(mask)
        if not self.store_size or min(mask.shape) <= self.store_size:
            return mask
        scale = self.store_size / min(mask.shape)
        return resized(mask, round(mask.shape[0] * scale), round(mask.shape[1] * scale))

    def _at_full_size(self, source: int) -> np.ndarray:
        height, width, orientation = self.frames[source].tolist()
        if source in self._faults or not height:
            return np.empty((0, 0), np.uint8)
        upright_shape = (width, height) if orientation > 4 else (height, width)
        with self._naming(source):
            if isinstance(item := self.items[source], Shapes):
                frame = height, width, orientation
                *grid, turn = grid_of(frame, item.size, self.grid, item.name)
                sides = upright_shape if turn == 1 else (height, width)
                with explained():
                    numbers = upright(item.rasterised(*sides, (grid[0], grid[1])), turn)
                return Coding(None, self.void).numbers(Painted(numbers), is_soft=False)
            painted, is_upright = decoded(item)
            mask = self._coding.numbers(painted, self._is_soft)
        # A mask that fits only the stored pixels of a rotated photo was drawn on those pixels.
        is_stored = self.grid == "stored" or mask.shape != upright_shape
        if not is_upright and is_stored and mask.shape == (height, width):
            return upright(mask, orientation)
        if mask.shape != upright_shape:
            raise UserError(
                f"The mask {self._named(source)} is {mask.shape[1]} x {mask.shape[0]}, and its "
                f"image is {upright_shape[1]} x {upright_shape[0]}. Resize the mask by nearest "
                "neighbour, or check that it belongs to this image."
            )
        return mask

    def contents(self) -> object:
        settings = self.grid, self._coding, self._is_soft, self.store_size
        return self._stamp, digest_of(self.frames), *settings

    def store(self, cache: Cache) -> None:
        self._stamp = stamp_of_sources(map(_comparable, self.items))
        self._choose_coding(cache)
        # `read` fills this in, so that the summaries need no second pass over the files.
        self._summaries = known = dict[int, tuple[int, int]]()
        super().store(cache)
        self._summaries = None

        def summary_of(source: int) -> tuple[int, int]:
            return known.get(source) or _summary(self._at_full_size(source))

        def summaries() -> Iterator[np.ndarray]:
            yield np.array([*self._for_each(summary_of)], np.uint64)

        entry = cache.open_small(Key("classes", self.name(0), self.contents()), summaries)
        self._highest, self._digests = entry[0].T.copy()

    def _choose_coding(self, cache: Cache) -> None:
        """Decide how the values of the masks become class numbers."""
        if all(isinstance(item, Shapes) for item in self.items):
            self.palette, self._faults, self._images = "numbers", {}, []
            self._coding, self._is_soft = Coding(None, self.void), False
            return
        census = self._census(cache)
        if self.palette is None:
            self._coding = coding = coding_of(census, self.void, self._named(0))
            self.palette, self.void = coding.palette or "numbers", coding.void
            self.index_colours = coding.index_colours
            say("masks", f"{coding.describe()}; `palette` overrides this")
        else:
            palette = None if isinstance(self.palette, str) else self.palette
            self._coding = Coding(palette, self.void, self.index_colours)
        self._is_soft = bool(self._coding.palette) and census.is_soft(self._coding.palette or ())
        if self._is_soft:
            say("masks", "pixels of soft edges, or with JPEG's noise, take the nearest class")

    def _for_each(self, read: Callable[[int], Any]) -> Iterator[Any]:
        count = len(self.items)
        return in_parallel(read, count, threads=node_cores(), chunk=16, label="reading masks")

    def highest_class(self) -> tuple[int, str]:
        """Return the highest class number in these masks, and the name of a mask that has it."""
        row = int(self.source_rows(self.of_samples(self._highest).argmax()))
        return int(self._highest[row]), self._named(row)

    def value_of(self, number: int) -> str:
        """Return the value or the colour that a class has in the files, as it would be typed."""
        return str(self._coding.palette[number] if self._coding.palette else number).replace(
            " ", ""
        )

    def _census(self, cache: Cache) -> Census:
        """Count the masks' values, and note which masks cannot be read."""

        def census_of(source: int) -> np.ndarray:
            with suppress(Unreadable):
                return decoded(self.items[source])[0].census()
            return np.empty((0, 5), np.int64)

        def fault_of(source: int) -> str | None:
            if (item := self.items[source]) is None:
                return "it has no mask"
            if isinstance(item, str) and not os.path.isfile(item):
                return f"it is missing, so {self._images[source]} has no mask"
            try:
                decoded(item)
            except Unreadable as error:
                return str(error)
            return None

        def still_valid(entry: Entry) -> bool:
            return all(map(fault_of, entry.empty_rows()))

        key = Key("census", self.name(0), self._stamp)
        entry = cache.open_small(key, lambda: self._for_each(census_of), still_valid=still_valid)
        self._faults = {source: fault_of(source) or "" for source in entry.empty_rows()}
        if len(self._faults) == len(self.items):
            name = self.name(0) or self._images[0]
            raise UserError(f"No mask can be used, such as that of {name}: {self._faults[0]}.")
        self._images = []
        return Census.of(entry.values.reshape(-1, 5))

    @contextmanager
    def _naming(self, source: int) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            raise UserError(f"The mask {self._named(source)} cannot be used: {error}.") from error

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, 8 * batch_size * self.batch_pixels)

    def apply_geometry(self, values: StoredValues, drawn: Drawn) -> torch.Tensor:
        masks = ImagePointers.in_cache(self.entry, values.rows) if self.entry else None
        masks = masks or ImagePointers.of_arrays([*map(np.ascontiguousarray, values)])
        return torch.from_numpy(drawn.masks(masks, buffers.empty))

    def add_to(
        self, regions: Regions, value: np.ndarray, shape: tuple[int, ...]
    ) -> Callable[[Regions], np.ndarray]:
        place = len(regions.masks)
        regions.masks.append(resized(value, shape[0], shape[1]))
        return lambda transformed: transformed.masks[place]

    def collate(self, transformed: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.stack(transformed).astype(np.int64))


def _summary(mask: np.ndarray) -> tuple[int, int]:
    """Return the highest class number and the content hash of a mask at its full size."""
    return int(mask.max(initial=0, where=mask != IGNORE)), xxh3_64_intdigest(mask.tobytes())


def _comparable(item: Any) -> Any:
    """Return a mask's source in a form that `stamp_of_sources` hashes by value."""
    if isinstance(item, Image.Image):
        return np.asarray(item), bytes(item.getpalette() or ())
    return item.digest() if isinstance(item, Shapes) else item
