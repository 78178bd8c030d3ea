"""The field of masks: a class number for each pixel of a sample's image."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self

import numpy as np
import torch
from PIL import Image

from stoker.console import say
from stoker.errors import UserError
from stoker.fields.field import StoredValues
from stoker.fields.spatial import Grid, Spatial
from stoker.hashing import digest_of
from stoker.images.compiled.one_pass import Located
from stoker.images.decode import Unreadable, explained, look_at, open_image, orientation_of, upright
from stoker.images.geometry import Geometry
from stoker.images.libraries import Regions
from stoker.images.mask_values import IGNORE, Census, Coding, Colour, Painted, coding_of, packed
from stoker.images.pixels import MAX_MEGAPIXELS
from stoker.loading.cache import Entry
from stoker.loading.cache_front import Cache, Key
from stoker.loading.host import Host, node_cores
from stoker.loading.parallel import in_parallel
from stoker.loading.settings import Workload
from stoker.loading.stamps import stamp_of_sources
from stoker.paths import absolute

# In a colour JPEG of a grey mask, the channels of a pixel differ by at most this much.
_JPEG_TINT = 32


class Mask(Spatial):
    """A field of segmentation masks: a class for each pixel of the sample's image.

    A batch is an int64 tensor of shape (N, H, W), in which 255 is padding or a pixel to ignore.

    Args:
        files: For each sample, a path, encoded bytes, a PIL image or an array.
        palette: The grey or the colour of each class, or "numbers" if the values are the class
            numbers. By default, Stoker works this out from the masks, and sets it here.
        void: A value or a colour that marks pixels to ignore.
        grid: "stored" takes the masks to be on the file's own pixels, before its EXIF orientation
            turns them.

    Example:
        >>> fields.Mask(["masks/1.png", "masks/2.png"], palette=[0, 255])
    """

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

    def check(self, images: list[str]) -> None:
        self._images = images

    def faults(self, is_thorough: bool) -> dict[int, str]:
        return self._faults

    def name(self, source_row: int) -> str | None:
        return item if isinstance(item := self.items[source_row], str) else None

    def read(self, source: int) -> np.ndarray:
        height, width, orientation = self.frames[source].tolist()
        if source in self._faults or not height:
            return np.empty((0, 0), np.uint8)
        with self._naming(source):
            painted, is_upright = _decoded(self.items[source])
            mask = self._coding.numbers(painted, self._is_soft)
        upright_shape = (width, height) if orientation > 4 else (height, width)
        # A mask that fits only the stored pixels of a turned photo must have been drawn on those.
        is_stored = self.grid == "stored" or mask.shape != upright_shape
        if not is_upright and is_stored and mask.shape == (height, width):
            return upright(mask, orientation)
        if mask.shape != upright_shape:
            raise UserError(
                f"The mask {self._named(source)} is {mask.shape[1]} x {mask.shape[0]}, and its "
                f"image is {upright_shape[1]} x {upright_shape[0]}. Resize it by nearest "
                "neighbour, or pair them anew."
            )
        return mask

    def contents(self) -> object:
        return self._stamp, digest_of(self.frames), self.grid, self._coding, self._is_soft

    def store(self, cache: Cache) -> None:
        self._stamp = stamp_of_sources(map(_comparable, self.items))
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
        super().store(cache)

        def highest() -> Iterator[np.ndarray]:
            masks = map(self.stored, range(len(self.sources)))
            yield np.array([mask.max(initial=0, where=mask != IGNORE) for mask in masks], np.uint8)

        self._highest = cache.open_small(
            Key("classes", self.name(0), self.contents()), highest
        ).values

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
                return _decoded(self.items[source])[0].census()
            return np.empty((0, 5), np.int64)

        def fault_of(source: int) -> str | None:
            if (item := self.items[source]) is None:
                return "it has no mask"
            if isinstance(item, str) and not os.path.isfile(item):
                return f"it is missing, so {self._images[source]} has no mask"
            try:
                _decoded(item)
            except Unreadable as error:
                return str(error)
            return None

        def still_valid(entry: Entry) -> bool:
            return all(map(fault_of, entry.empty_rows()))

        def counted() -> Iterator[np.ndarray]:
            options = {"threads": node_cores(), "chunk": 16, "label": "reading masks"}
            return in_parallel(census_of, len(self.items), **options)  # type: ignore[arg-type]

        key = Key("census", self.name(0), self._stamp)
        entry = cache.open_small(key, counted, still_valid=still_valid)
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

    def under(self, values: StoredValues, geometry: Geometry) -> torch.Tensor:
        masks = Located.in_cache(self.entry, values.rows) if self.entry else None
        masks = masks or Located.of_arrays([*map(np.ascontiguousarray, values)])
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


def _comparable(item: Any) -> Any:
    return (
        (np.asarray(item), bytes(item.getpalette() or ()))
        if isinstance(item, Image.Image)
        else item
    )


def _decoded(item: Any) -> tuple[Painted, bool]:
    """Return a mask's values, and whether an EXIF orientation of its own has turned them."""
    if item is None:
        raise Unreadable("it is missing")
    if isinstance(item, Image.Image):
        return _of_pillow(item)
    if not isinstance(item, str | bytes):
        return Painted(_one_value_a_pixel(np.asarray(item))), False
    with open_image(item) if isinstance(item, str) else io.BytesIO(item) as file, explained():
        return look_at(file, MAX_MEGAPIXELS, _of_pillow)


def _of_pillow(image: Image.Image) -> tuple[Painted, bool]:
    is_turned, is_jpeg = orientation_of(image) != 1, image.format in ("JPEG", "MPO")
    # Pillow turns a TIFF as it loads it.
    image.load()
    pixels, palette = np.asarray(image), None
    if image.mode == "1":
        palette = np.array([0, 255])
    elif image.mode == "P":
        colours = np.zeros(768, np.uint8)
        listed = image.getpalette() or []
        colours[: len(listed)] = listed
        palette = packed(colours.reshape(256, 3))
    elif is_jpeg and image.mode == "RGB" and np.ptp(pixels, axis=2).max() <= _JPEG_TINT:
        pixels = np.asarray(image.convert("L"))
    values = upright(_one_value_a_pixel(pixels), orientation_of(image))
    return Painted(values, palette, is_jpeg), is_turned


def _one_value_a_pixel(pixels: np.ndarray) -> np.ndarray:
    is_image = pixels.ndim in (2, 3) and pixels.size and pixels.shape[2:] <= (4,)
    if not is_image or pixels.dtype.kind not in "biuf":
        raise Unreadable(f"it is {pixels.dtype} {pixels.shape}; give a number for each pixel")
    if pixels.dtype.kind == "f" and len(wrong := pixels[pixels % 1 != 0]):
        raise Unreadable(f"it holds {wrong[0]}; give a whole number for each pixel")
    if pixels.dtype != np.uint8:
        pixels = pixels.astype(np.uint8 if pixels.dtype == bool else np.int64)
    bands = np.atleast_3d(pixels)
    if bands.shape[2] in (2, 4):
        if bands[..., -1].min() != bands[..., -1].max():
            raise Unreadable("parts of it are transparent; paint them in a class's colour")
        bands = bands[..., :-1]
    return packed(bands)
