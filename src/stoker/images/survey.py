"""Read every image once, to record its content hash and what 8-bit RGB would lose of it."""

import hashlib
import io
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry
from stoker.core.console import say
from stoker.core.errors import some_of
from stoker.core.parallel import in_parallel
from stoker.images.decode import Unreadable, deep_values, explained, look_at
from stoker.images.depth import (
    Channels,
    PixelFormat,
    Range,
    TypedRange,
    chosen_range,
    scaling_line,
    scaling_warnings,
)
from stoker.images.sources import Source
from stoker.images.tiff import NoCodec, read_tiff

SURVEY_VERSION = 3
# An image has the flag MEASURED_BAND if its fourth band does not look like transparency.
UNREAD, DEEP, FLOAT, FOURTH_BAND, MEASURED_BAND, SEE_THROUGH, BANDS, PAGES = (
    1 << n for n in range(8)
)
# A record with this flag describes one band of a deep image. Its digest is the image's index, and
# its number of bands is the band's index.
_ONE_BAND = 1 << 8
# The bits above the flags store the number of bands, for BANDS and FOURTH_BAND.
_COUNT_SHIFT = 16
_RECORD = np.dtype([("digest", "<u8"), ("flags", "<u8"), ("low", "<f8"), ("high", "<f8")])
_CHUNK = 64


@dataclass(frozen=True)
class ImageStats:
    """A record for each image, and for each band of the deep images that have several bands."""

    records: np.ndarray
    band_records: np.ndarray = field(default_factory=lambda: np.empty(0, _RECORD))

    def subset(self, rows: np.ndarray | None) -> "ImageStats":
        """Return the records of some of the source's images."""
        if rows is None:
            return self
        bands = self.band_records
        return ImageStats(
            self.records[rows], bands[np.isin(bands["digest"].astype(np.int64), rows)]
        )

    @property
    def digests(self) -> np.ndarray:
        return np.ascontiguousarray(self.records["digest"])

    def having(self, flag: int) -> np.ndarray:
        return self.records[self.records["flags"] & flag > 0]

    def levels(
        self, typed: TypedRange, channels: Channels, may_be_deep: bool = True
    ) -> PixelFormat:
        """Choose a dataset's pixel format from these training images, by majority."""
        deep = self.having(DEEP)
        ends = chosen_range(typed, deep["low"], deep["high"])
        has_alpha = 2 * len(self.having(MEASURED_BAND)) <= len(self.having(FOURTH_BAND))
        if channels == "auto":
            channels = int(np.bincount(self._bands(has_alpha), minlength=4).argmax()) or 3
        is_deep = 2 * len(self.having(BANDS | DEEP if ends else BANDS)) > len(self.records)
        full_depth = channels != 3 or (is_deep and may_be_deep)
        band_ranges = self._band_ranges() if full_depth and ends and typed == "auto" else ()
        return PixelFormat(
            ends, has_alpha and channels in (1, 3), channels, full_depth, band_ranges
        )

    def _band_ranges(self) -> tuple[Range, ...]:
        bands = self.band_records
        numbers = (bands["flags"] >> _COUNT_SHIFT).astype(np.int64)
        count = int(numbers.max(initial=-1)) + 1
        lows, highs = np.full(count, np.inf), np.full(count, -np.inf)
        np.minimum.at(lows, numbers, bands["low"])
        np.maximum.at(highs, numbers, bands["high"])
        # A band that never varies, or is always missing, is black.
        lows = np.where(np.isfinite(lows), lows, 0)
        highs = np.where(highs > lows, highs, lows + np.maximum(1, np.abs(lows)))
        return tuple(zip(lows.tolist(), highs.tolist(), strict=True))

    def _bands(self, has_alpha: bool) -> np.ndarray:
        """Return each image's number of bands, or 0 if it has only colours and transparency."""
        flags = self.records["flags"].astype(np.int64)
        return (flags >> _COUNT_SHIFT) * (flags & (BANDS if has_alpha else BANDS | FOURTH_BAND) > 0)

    def account(self, levels: PixelFormat) -> list[str]:
        """Print what decoding changes in these images, and return warnings about what it loses."""
        deep, found = self.having(DEEP), list[str]()
        deep = deep[deep["low"] <= deep["high"]]
        if len(deep):
            white = np.where(deep["flags"] & FLOAT, 1, 65535)
            ends, steps = levels.pixel_range, levels.steps
            say("pixels", scaling_line(len(deep), ends or (0, white.max()), steps))
            found += scaling_warnings(deep["low"], deep["high"], ends or (0, white), steps)
        if levels.band_ranges:
            ranges = (f"{low:g} to {high:g}" for low, high in levels.band_ranges)
            say("pixels", f"each band is scaled by its own range in training: {some_of(ranges, 8)}")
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


class Hashing(Source):
    """A source that records the content hash of each ordinary JPEG or PNG file that is opened.

    A first run decodes through this class, so that its survey need not read those files again.
    """

    def __init__(self, source: Source) -> None:
        # A file that has not been hashed yet has the value 0.
        self.source, self.digests = source, np.zeros(len(source), np.uint64)

    def __len__(self) -> int:
        return len(self.source)

    def name(self, row: int) -> str:
        return self.source.name(row)

    @property
    def place(self) -> str:
        return self.source.place

    def open(self, row: int) -> BinaryIO:
        file = self.source.open(row)
        if isinstance(file, io.BytesIO) and _is_plain(data := file.getvalue()):
            self.digests[row] = xxh3_64_intdigest(data)
        return file

    def seems_plain(self) -> bool:
        """Return True if an evenly spaced sample of the files are all ordinary JPEGs or PNGs."""
        rows = range(0, len(self), len(self) // 16 + 1)
        for row in rows:
            with suppress(Unreadable), explained():
                self.open(row).close()
        return bool(self.digests[rows].all())


def survey(
    source: Source,
    max_megapixels: float,
    cache: Cache,
    asked: PixelFormat | Channels,
    stamp: str | None,
    noted: np.ndarray,
) -> ImageStats:
    """Read every image's record. With a cache, files are read again only if `stamp` changes.

    `asked` is a checkpoint's pixel format, or else the value of `data.channels`. `noted` contains
    the hashes that `Hashing` has already computed.
    """
    channels = asked.channels if isinstance(asked, PixelFormat) else asked
    obeys_tags = not isinstance(asked, PixelFormat) or asked.obeys_tiff_tags
    # A TIFF with this many pages is read as one image, whose bands are the pages.
    pages = None if channels in ("auto", 1, 3) else int(channels)
    traits = partial(_traits_of_file, max_megapixels=max_megapixels, pages=pages, tags=obeys_tags)
    records_of = partial(_records, source, max_megapixels, traits)

    def chunk(number: int) -> np.ndarray:
        rows = range(number * _CHUNK, min(len(source), (number + 1) * _CHUNK))
        known = enumerate(noted[rows.start : rows.stop].tolist(), rows.start)
        made = ([(digest, 0, 0, 0)] if digest else records_of(row) for row, digest in known)
        return np.array([record for records in made for record in records], _RECORD)

    def of_entry(entry: Entry) -> ImageStats:
        records = entry.values.view(_RECORD)
        is_band = records["flags"] & _ONE_BAND > 0
        return ImageStats(records[~is_band], records[is_band])

    def chunks() -> Iterator[np.ndarray]:
        count = math.ceil(len(source) / _CHUNK)
        made = in_parallel(chunk, count, threads=cache.threads, chunk=1, label="reading")
        return (records.view(np.uint8) for records in made)

    def still_valid(entry: Entry) -> bool:
        """Return False if a file has become readable, through a new permission or codec."""
        unread = np.flatnonzero(of_entry(entry).records["flags"] & UNREAD).tolist()
        return all(records_of(row)[0][1] & UNREAD for row in unread)

    version = stamp and (stamp, float(max_megapixels), pages, obeys_tags, SURVEY_VERSION)
    key, size = Key("digests", source.place, version), len(source) * _RECORD.itemsize
    return of_entry(cache.open_small(key, chunks, size, still_valid=still_valid))


class _Traits(NamedTuple):
    flags: int = 0
    # The lowest and the highest value of each band of a deep image, as an array of shape (2, C).
    extremes: np.ndarray | None = None


def _records(
    source: Source, max_megapixels: float, traits_of: Callable[[BinaryIO], _Traits], row: int
) -> list[tuple[int, int, float, float]]:
    """Return an image's record, followed by any records of its bands."""
    with suppress(Unreadable), explained():
        if source.holds_pixels:
            pixels = np.ascontiguousarray(source.read(row, None, max_megapixels))
            return [(xxh3_64_intdigest(pixels.data, pixels.shape[0]), 0, 0, 0)]
        with source.open(row) as file:
            flags, extremes = traits_of(file)
            file.seek(0)
            digest = hashlib.file_digest(file, xxh3_64).intdigest()  # type: ignore[call-overload]
        if extremes is None:
            return [(digest, flags, 0, 0)]
        has_bands = flags & (BANDS | MEASURED_BAND) and extremes.shape[1] > 1
        bands = enumerate(extremes.T.tolist() if has_bands else ())
        return [
            (digest, flags, extremes[0].min(), extremes[1].max()),
            *((row, _ONE_BAND | band << _COUNT_SHIFT, low, high) for band, (low, high) in bands),
        ]
    return [(xxh3_64_intdigest(ascii(source.name(row)).encode()), UNREAD, 0, 0)]


def _is_plain(start: bytes) -> bool:
    """Return True if a file's first bytes show a JPEG, or an 8-bit PNG with no transparency."""
    is_plain_png = start.startswith(b"\x89PNG") and start[24:26] in (b"\x08\x00", b"\x08\x02")
    return start.startswith(b"\xff\xd8\xff") or (is_plain_png and start[37:41] == b"IDAT")


def _traits_of_file(
    file: BinaryIO, max_megapixels: float, pages: int | None, tags: bool
) -> _Traits:
    if _is_plain(file.read(41)):
        return _Traits()
    file.seek(0)
    try:
        tiff = read_tiff(file, max_megapixels, pages, tags)
    except NoCodec as error:  # Pillow may still read three of its bands.
        return _Traits(UNREAD | BANDS | error.args[1] << _COUNT_SHIFT)
    if tiff is None:
        return look_at(file, max_megapixels, _traits)
    values, count = tiff.values, tiff.values.shape[2]
    flags = PAGES * tiff.has_pages | (BANDS | count << _COUNT_SHIFT if count > 1 else 0)
    return _Traits(flags) if values.dtype == np.uint8 else _deep(flags, values, tiff.is_rgb)


def _traits(image: Image.Image) -> _Traits:
    flags, values = SEE_THROUGH * ("transparency" in image.info), deep_values(image)
    if image.mode in ("RGBA", "LA"):
        flags |= _band_flags(np.asarray(image)) | len(image.mode) << _COUNT_SHIFT
    flags |= PAGES * getattr(image, "is_animated", False)
    if values is None:
        return _Traits(flags)
    values = np.atleast_3d(values)
    return _deep(flags, values if flags & MEASURED_BAND else values[..., :3], is_rgb=True)


def _deep(flags: int, values: np.ndarray, is_rgb: bool) -> _Traits:
    lows = np.ma.filled(values.min(axis=0).min(axis=0).astype(float), np.inf)
    highs = np.ma.filled(values.max(axis=0).max(axis=0).astype(float), -np.inf)
    # Scaling red, green and blue by separate ranges would change an image's colours.
    if is_rgb:
        lows[:3], highs[:3] = lows[:3].min(), highs[:3].max()
    return _Traits(flags | DEEP | FLOAT * (values.dtype.kind == "f"), np.array([lows, highs]))


def _band_flags(pixels: np.ndarray) -> int:
    """Return the flags that say whether an image's last band is transparency or a measurement.

    The band counts as transparency if it is mostly opaque or clear, or if the image is plain black
    or white, so that the band alone forms the picture.
    """
    colours, band = pixels[..., :-1], pixels[..., -1]
    opaque, clear = np.count_nonzero(band >= 250), np.count_nonzero(band <= 5)
    is_ink = clear < band.size and (colours.max() == 0 or colours.min() == 255)
    is_alpha = is_ink or (opaque and 2 * (opaque + clear) >= band.size)
    return FOURTH_BAND | SEE_THROUGH * bool(band.min() < 255) | MEASURED_BAND * (not is_alpha)
