"""Decode mask files, and convert their grey levels or colours to class numbers."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from stoker.core.errors import UserError, some_of
from stoker.images.decode import Unreadable, explained, look_at, open_image, orientation_of, upright
from stoker.images.pixels import MAX_MEGAPIXELS

IGNORE = 255
Colour = int | Sequence[int]
# Grey levels that are at least this far apart were chosen for display, and are not class numbers.
WIDE_GAP = 25
# How far JPEG's noise, or the tail of a blur, moves a value from that of its class.
_NOISE = 12
# This many in-between values show that edges were smoothed. Fewer may be thin classes.
_SOFT_VALUES = 4
# A colour is packed into one integer that has this bit set. A grey level is stored as it is.
_COLOUR = 1 << 40
_VOCS_VOID = [224, 224, 192]
_MOST_VALUES = 512

# In a colour JPEG of a grey mask, the channels of a pixel differ by at most this much.
_JPEG_TINT = 32


class Painted(NamedTuple):
    """A decoded mask."""

    # HW. Greys, packed colours, or indices into `palette`.
    values: np.ndarray
    # The packed colour or the grey of each index, for a file that has a palette.
    palette: np.ndarray | None = None
    is_jpeg: bool = False

    def shown(self) -> np.ndarray:
        """Return each pixel's grey or packed colour."""
        return self.values if self.palette is None else self.palette[self.values]

    def census(self) -> np.ndarray:
        """Count the mask's values.

        Each row has an index (or -1), its grey or packed colour, its number of pixels, the number
        of those that equal all four neighbours, and whether the mask is a JPEG.
        """
        values = self.values
        middle = values[1:-1, 1:-1]
        is_flat = (middle == values[:-2, 1:-1]) & (middle == values[2:, 1:-1])
        is_flat &= (middle == values[1:-1, :-2]) & (middle == values[1:-1, 2:])
        # Counting runs of equal values is many times quicker than counting pixels.
        starts = np.flatnonzero(np.diff(flat := values.ravel(), prepend=flat[:1] ^ 1))
        found, which = np.unique(flat[starts], return_inverse=True)
        counts = np.bincount(which, np.diff(starts, append=flat.size)).astype(np.int64)
        on_edges = np.concatenate([middle[~is_flat], values[[0, -1]], values[1:-1, [0, -1]]], None)
        edges = np.bincount(np.searchsorted(found, on_edges), minlength=len(found))
        columns = [found, self.palette[found]] if self.palette is not None else [-1, found]
        columns += [counts, (counts - edges).clip(0), self.is_jpeg]
        rows = np.column_stack(np.broadcast_arrays(*columns)).astype(np.int64)
        return rows[np.argsort(-counts, kind="stable")[:_MOST_VALUES]]


def packed(bands: np.ndarray) -> np.ndarray:
    """Turn pixels with one or three bands, on the last axis, into one integer each."""
    if bands.shape[-1] == 1 or (bands == bands[..., :1]).all():
        return bands[..., 0]
    red, green, blue = np.moveaxis(bands.astype(np.int64), -1, 0)
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def unpacked(value: int) -> int | list[int]:
    """Return a grey as it is, and a packed colour as red, green and blue."""
    return [value >> 16 & 255, value >> 8 & 255, value & 255] if value >= _COLOUR else value


@dataclass
class Census:
    """The values of all the masks of one split."""

    pixels: Counter[int]
    flat_pixels: Counter[int]
    # The colours that each index has in the files with a palette.
    colours_of_index: dict[int, set[int]]
    # The values of the files without a palette.
    unindexed: set[int]
    has_jpeg: bool

    @classmethod
    def of(cls, rows: np.ndarray) -> "Census":
        """Add up the rows that `Painted.census` returned for each mask."""
        values, which = np.unique(rows[:, 1], return_inverse=True)
        pixels, flat = (
            Counter(dict(zip(values.tolist(), np.bincount(which, column).tolist(), strict=True)))
            for column in (rows[:, 2], rows[:, 3])
        )
        colours: dict[int, set[int]] = defaultdict(set)
        for index, colour in np.unique(rows[:, :2], axis=0).tolist():
            colours[index].add(colour)
        unindexed = colours.pop(-1, set())
        return cls(pixels, flat, dict(colours), unindexed, bool(rows[:, 4].any()))

    @property
    def areas(self) -> list[int]:
        """The values that fill areas, as opposed to those that occur only along edges."""
        return sorted(v for v, count in self.pixels.items() if 10 * self.flat_pixels[v] >= count)

    def is_soft(self, palette: Iterable[Colour]) -> bool:
        """Return True if the masks have values between those of their classes."""
        others = self.pixels.keys() - {*_keys(palette)} - {*self.areas}
        return self.has_jpeg or len(others) >= _SOFT_VALUES


@dataclass(frozen=True)
class Coding:
    """The rule that converts the values of a mask to class numbers."""

    # Each class's grey or colour. With None, a value or a palette's index is the class number.
    palette: list[Colour] | None = None
    void: Colour | None = None
    # With no `palette`: the colour that each index had in the training masks.
    index_colours: list[list[int]] | None = None

    def describe(self) -> str:
        if self.palette is None:
            return "values are class numbers, and 255 is ignored"
        classes = (f"{colour} is class {number}" for number, colour in enumerate(self.palette))
        return some_of(classes, 32) + ("" if self.void is None else f"; {self.void} is ignored")

    def numbers(self, mask: Painted, is_soft: bool) -> np.ndarray:
        """Return the mask as uint8 class numbers. If it `is_soft`, edges take the nearest class."""
        if self.palette is not None:
            return self._by_palette(mask.shown(), self.palette, is_soft or mask.is_jpeg)
        if mask.is_jpeg:
            raise Unreadable(
                "it is a JPEG, which blurs class numbers; save the original as PNG, or list each "
                "class's grey or colour as `palette`"
            )
        numbers = self._reindexed(mask)
        if numbers.max() >= _COLOUR:
            raise Unreadable("it is in colours; pass `palette`, with the colour of each class")
        if self.void is not None:
            numbers = np.where(numbers == self.void, np.uint8(IGNORE), numbers)
        if len(wrong := numbers[(numbers < 0) | (numbers > IGNORE)]):
            raise Unreadable(
                f"it holds {wrong[0]}, and classes go from 0 to 254; list its values as `palette`, "
                "or pass that one as `void`"
            )
        return numbers.astype(np.uint8)

    def _reindexed(self, mask: Painted) -> np.ndarray:
        """Renumber a mask whose palette has the training colours at different indices."""
        if not self.index_colours:
            return mask.values
        index_of = {colour: index for index, colour in self.index_colours}
        colours = np.sort(mask.census()[:, 1])
        if not index_of.keys() >= {*colours.tolist()}:
            return mask.values
        indices = np.array([index_of[colour] for colour in colours.tolist()])
        return indices[np.searchsorted(colours, mask.shown())]

    def _by_palette(self, values: np.ndarray, palette: list[Colour], is_soft: bool) -> np.ndarray:
        voids = [] if self.void is None else [self.void]
        known = np.array(_keys([*palette, *voids]))
        numbers = np.array([*range(len(palette)), *[IGNORE] * len(voids)], np.uint8)
        # A colour that is both a class and void is void.
        numbers[known == known[-1]] = numbers[-1]
        census = Painted(values).census()
        found = np.unique(values) if len(census) == _MOST_VALUES else np.sort(census[:, 1])
        distances = np.abs(_as_rgb(found)[:, None] - _as_rgb(known)).max(axis=2)
        areas = census[(census[:, 3] >= 16) & (2 * census[:, 3] >= census[:, 2]), 1]
        nearest = distances.min(axis=1)
        is_unknown = (nearest > 2 * _NOISE) & np.isin(found, areas) if is_soft else nearest > 0
        if is_unknown.any():
            colour = unpacked(int(found[is_unknown][0]))
            raise Unreadable(f"its colour {colour} is not in `palette`; add it")
        return numbers[distances.argmin(axis=1)][np.searchsorted(found, values)]


def coding_of(census: Census, void: Colour | None, example: str) -> Coding:
    """Decide how to read masks that have these values. `example` names a mask, for an error."""
    indices = census.colours_of_index
    are_palettes_alike = all(len(colours) == 1 for colours in indices.values())
    # A PNG optimiser may have saved some masks with a palette, and others without a palette.
    bare = census.unindexed - {0}
    are_bare_indices = bare <= {*indices, IGNORE} and not bare & set().union(*indices.values())
    if indices and are_palettes_alike and are_bare_indices:
        pairs = [[index, *colours] for index, colours in sorted(indices.items())]
        is_grey_ramp = all(index == colour for index, colour in pairs)
        if not is_grey_ramp:
            are_distinct = len({colour for _, colour in pairs}) == len(pairs)
            return Coding(None, void, pairs if are_distinct else None)
    voids = _keys([] if void is None else [void])
    values = sorted(census.pixels.keys() - {*voids})
    if values and values[-1] >= _COLOUR:
        return _coding_of_colours(census, values, void, example)
    if greys := _greys_under_noise(census, values):
        return Coding(greys, void)
    is_spaced = len(values) > 1 and all(b - a >= WIDE_GAP for a, b in pairwise(values))
    if is_spaced and not census.has_jpeg:
        return Coding([*values], void)
    if indices and any(colours != {index} for index, colours in indices.items()):
        # The greys in these palettes are the class numbers.
        highest = max((value for value in values if value != IGNORE), default=0)
        return Coding([*range(highest + 1)], IGNORE if void is None else void)
    return Coding(None, void)


def _coding_of_colours(
    census: Census, values: list[int], void: Colour | None, example: str
) -> Coding:
    areas = [value for value in census.areas if value in {*values}]
    classes = areas if len(values) - len(areas) >= _SOFT_VALUES and len(values) > 32 else values
    if census.has_jpeg or not 1 < len(classes) <= IGNORE:
        commonest = [unpacked(value) for value, _ in census.pixels.most_common(8)]
        raise UserError(
            f"The classes of masks such as {example} cannot be told from their {len(values):,} "
            f"colours, of which the commonest are {some_of(commonest)}. List the colour of each "
            "class as `palette`."
        )
    colours: list[Colour] = sorted(map(unpacked, classes), key=_rgb_of)
    if void is None and _VOCS_VOID in colours:
        colours.remove(void := _VOCS_VOID)
    return Coding(colours, void)


def _greys_under_noise(census: Census, values: list[int]) -> list[Colour] | None:
    """Return the greys of the classes, if the other values are soft edges or JPEG's noise."""
    groups: list[list[int]] = []
    for value in (area for area in census.areas if area in values):
        if groups and value - groups[-1][-1] <= _NOISE:
            groups[-1].append(value)
        else:
            groups.append([value])
    if not groups or any(group[-1] - group[0] > _NOISE for group in groups):
        return None
    greys = [max(group, key=census.pixels.__getitem__) for group in groups]
    # A thin white object, such as a crack, fills no area.
    if values[-1] >= 200 > greys[-1]:
        greys.append(255)
    greys = [0 if grey <= _NOISE else 255 if abs(grey - 255) <= _NOISE else grey for grey in greys]
    between = [value for value in values if all(abs(value - grey) > _NOISE for grey in greys)]
    is_spaced = len(greys) > 1 and all(b - a >= WIDE_GAP for a, b in pairwise(greys))
    return [*greys] if is_spaced and (census.has_jpeg or len(between) >= _SOFT_VALUES) else None


def _keys(colours: Iterable[Colour]) -> list[int]:
    return [int(packed(np.array(colour, np.int64, ndmin=2))[0]) for colour in colours]


def _rgb_of(colour: Colour) -> list[int]:
    return [colour] * 3 if isinstance(colour, int) else [*colour]


def _as_rgb(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.int64)[:, None]
    return np.where(values >= _COLOUR, values >> np.array([16, 8, 0]) & 255, values)


def decoded(item: Any) -> tuple[Painted, bool]:
    """Return a mask's values, and whether the mask's own EXIF orientation was applied."""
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
    # Pillow applies the orientation of a TIFF while loading the file.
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
