"""One look at every image: the digest of its contents, and what 8-bit RGB would lose of it."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from stoker.console import say
from stoker.images.bands import NoCodec, many_bands
from stoker.images.decode import Unreadable, deep_values, explained, look_at
from stoker.images.depth import (
    Channels,
    Levels,
    TypedRange,
    chosen_range,
    scaling_line,
    scaling_warnings,
)
from stoker.images.sources import Source
from stoker.loading import cache
from stoker.loading.parallel import in_parallel

SURVEY_VERSION = 2
# An image has the flag MEASURED_BAND if its fourth band does not look like transparency.
UNREAD, DEEP, FLOAT, FOURTH_BAND, MEASURED_BAND, SEE_THROUGH, BANDS, PAGES = (
    1 << n for n in range(8)
)
_COUNT_SHIFT = 16  # Above the flags is the number of bands, for BANDS and FOURTH_BAND.
_RECORD = np.dtype([("digest", "<u8"), ("flags", "<u8"), ("low", "<f8"), ("high", "<f8")])
_CHUNK = 64


@dataclass(frozen=True)
class Survey:
    """A record for each image."""

    records: np.ndarray

    def __getitem__(self, rows: np.ndarray | None) -> "Survey":
        return self if rows is None else Survey(self.records[rows])

    @property
    def digests(self) -> np.ndarray:
        return np.ascontiguousarray(self.records["digest"])

    def having(self, flag: int) -> np.ndarray:
        return self.records[self.records["flags"] & flag > 0]

    def levels(self, typed: TypedRange, channels: Channels, may_be_deep: bool = True) -> Levels:
        """How to decode a dataset whose training images these are. Most of them decide."""
        deep = self.having(DEEP)
        ends = chosen_range(typed, deep["low"], deep["high"])
        has_alpha = 2 * len(self.having(MEASURED_BAND)) <= len(self.having(FOURTH_BAND))
        if channels == "auto":
            channels = int(np.bincount(self._bands(has_alpha), minlength=4).argmax()) or 3
        is_deep = 2 * len(self.having(BANDS | DEEP if ends else BANDS)) > len(self.records)
        full_depth = channels != 3 or (is_deep and may_be_deep)
        return Levels(ends, has_alpha and channels in (1, 3), channels, full_depth)

    def _bands(self, has_alpha: bool) -> np.ndarray:
        """Those of each image, or 0 if it has just colours and transparency."""
        flags = self.records["flags"].astype(np.int64)
        return (flags >> _COUNT_SHIFT) * (flags & (BANDS if has_alpha else BANDS | FOURTH_BAND) > 0)

    def account(self, levels: Levels) -> list[str]:
        """Say what decoding changes in these images, and return a warning for what it loses."""
        deep, found = self.having(DEEP), list[str]()
        if len(deep):
            white = np.where(deep["flags"] & FLOAT, 1, 65535)
            ends, steps = levels.pixel_range, levels.steps
            say("pixels", scaling_line(len(deep), ends or (0, white.max()), steps))
            found += scaling_warnings(deep["low"], deep["high"], ends or (0, white), steps)
        if levels.channels != 3:
            say("pixels", f"the network is given {levels.channels} bands (data.channels)")
        if levels.has_alpha and (count := len(self.having(SEE_THROUGH))):
            say("pixels", f"{count:,} images are blended with white where they are transparent")
        bands = self._bands(levels.has_alpha)
        if count := int((bands > levels.channels).sum()):
            found.append(
                f"{count:,} images have a band that is neither a colour nor transparency, such as "
                f"near infrared. It is left out: they have up to {bands.max()}, and the network is "
                f"given the first {levels.channels} (data.channels)."
            )
        if count := len(self.having(PAGES)):
            found.append(
                f"{count:,} files have several pages or frames, and only the first is read. "
                "If they are bands, give their number as data.channels. Otherwise save each "
                "as an image of its own."
            )
        return found


def survey(
    source: Source,
    max_megapixels: float,
    threads: int,
    folder: Path | None,
    place: str,
    channels: Channels = "auto",
) -> Survey:
    """With a cache `folder`, the files are read again only after they have changed."""
    pages = None if channels in ("auto", 1, 3) else int(channels)  # So many may be its bands.
    record = partial(_record, source, max_megapixels=max_megapixels, pages=pages)

    def chunk(number: int) -> np.ndarray:
        rows = range(number * _CHUNK, min(len(source), (number + 1) * _CHUNK))
        return np.array([*map(record, rows)], _RECORD)

    def chunks() -> Iterator[np.ndarray]:
        count = math.ceil(len(source) / _CHUNK)
        made = in_parallel(chunk, count, threads=threads, chunk=1, label="reading")
        return (records.view(np.uint8) for records in made)

    def still_valid(entry: cache.Entry) -> bool:
        """A file can become readable with no change to it: a permission, a new codec."""
        unread = np.flatnonzero(entry.values.view(_RECORD)["flags"] & UNREAD).tolist()
        return all(record(row)[1] & UNREAD for row in unread)

    if folder and len(source):
        version = source.fingerprint(), float(max_megapixels), pages, SURVEY_VERSION
        folder /= cache.entry_name("digests", place, *version)
    size = len(source) * _RECORD.itemsize
    entry = cache.open_or_hold(folder if size else None, chunks, size, still_valid)
    return Survey(entry.values.view(_RECORD).copy())


def _record(
    source: Source, row: int, max_megapixels: float, pages: int | None
) -> tuple[int, int, float, float]:
    with suppress(Unreadable), explained():
        if source.holds_pixels:
            pixels = np.ascontiguousarray(source.read(row, None, max_megapixels))
            return xxh3_64_intdigest(pixels.data, pixels.shape[0]), 0, 0, 0
        with source.open(row) as file:
            traits = _traits_of_file(file, max_megapixels, pages)
            file.seek(0)
            digest: Any = hashlib.file_digest(file, xxh3_64)  # type: ignore[call-overload]
            return digest.intdigest(), *traits
    return xxh3_64_intdigest(ascii(source.name(row)).encode()), UNREAD, 0, 0


def _traits_of_file(
    file: BinaryIO, max_megapixels: float, pages: int | None
) -> tuple[int, float, float]:
    """Most images are JPEGs or plain PNGs, which their first bytes show."""
    start = file.read(41)
    is_plain_png = start.startswith(b"\x89PNG") and start[24:26] in (b"\x08\x00", b"\x08\x02")
    if start.startswith(b"\xff\xd8\xff") or (is_plain_png and start.endswith(b"IDAT")):
        return 0, 0, 0
    file.seek(0)
    try:
        values = many_bands(file, max_megapixels, pages)
    except NoCodec as error:  # Pillow may still read three of its bands.
        return UNREAD | BANDS | error.args[1] << _COUNT_SHIFT, 0, 0
    if values is None:
        return look_at(file, max_megapixels, _traits)
    flags = DEEP * (values.dtype != np.uint8) | FLOAT * (values.dtype.kind == "f")
    return flags | BANDS | values.shape[2] << _COUNT_SHIFT, float(values.min()), float(values.max())


def _traits(image: Image.Image) -> tuple[int, float, float]:
    flags, values = SEE_THROUGH * ("transparency" in image.info), deep_values(image)
    if image.mode in ("RGBA", "LA"):
        flags |= _band_flags(np.asarray(image)) | len(image.mode) << _COUNT_SHIFT
    low = high = 0.0
    if values is not None:
        flags |= DEEP | FLOAT * (values.dtype.kind == "f")
        colours = values[..., :3] if values.ndim == 3 and not flags & MEASURED_BAND else values
        low, high = float(colours.min()), float(colours.max())
    return flags | PAGES * getattr(image, "is_animated", False), low, high


def _band_flags(pixels: np.ndarray) -> int:
    """Transparency is mostly all or nothing, or else it is what draws in black or in white."""
    colours, band = pixels[..., :-1], pixels[..., -1]
    opaque, clear = np.count_nonzero(band >= 250), np.count_nonzero(band <= 5)
    is_ink = clear < band.size and (colours.max() == 0 or colours.min() == 255)
    is_alpha = is_ink or (opaque and 2 * (opaque + clear) >= band.size)
    return FOURTH_BAND | SEE_THROUGH * bool(band.min() < 255) | MEASURED_BAND * (not is_alpha)
