"""One look at every image: the digest of its contents, and what 8-bit RGB would lose of it."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from stoker.console import say
from stoker.images.decode import Unreadable, deep_values, explained, look_at
from stoker.images.depth import Levels, TypedRange, chosen_range, scaling_line, scaling_warnings
from stoker.images.sources import Source
from stoker.loading import cache
from stoker.loading.parallel import in_parallel

SURVEY_VERSION = 1
# An image has the flag MEASURED_BAND if its fourth band does not look like transparency.
UNREAD, DEEP, FLOAT, FOURTH_BAND, MEASURED_BAND, SEE_THROUGH, BANDS, PAGES = (
    1 << n for n in range(8)
)
_RECORD = np.dtype([("digest", "<u8"), ("flags", "<u8"), ("low", "<f8"), ("high", "<f8")])
_CHUNK = 64
_SAMPLES_PER_PIXEL = 277  # A TIFF tag.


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

    def levels(self, typed: TypedRange) -> Levels:
        """How to decode a dataset whose training images these are."""
        deep = self.having(DEEP)
        has_alpha = 2 * len(self.having(MEASURED_BAND)) <= len(self.having(FOURTH_BAND))
        return Levels(chosen_range(typed, deep["low"], deep["high"]), has_alpha)

    def account(self, levels: Levels) -> list[str]:
        """Say what decoding changes in these images, and return a warning for what it loses."""
        deep, found = self.having(DEEP), list[str]()
        if len(deep):
            white = np.where(deep["flags"] & FLOAT, 1, 65535)
            say("pixels", scaling_line(len(deep), levels.pixel_range or (0, white.max())))
            found += scaling_warnings(deep["low"], deep["high"], levels.pixel_range or (0, white))
        if levels.has_alpha and (count := len(self.having(SEE_THROUGH))):
            say("pixels", f"{count:,} images are blended with white where they are transparent")
        if count := len(self.having(BANDS if levels.has_alpha else BANDS | FOURTH_BAND)):
            found.append(
                f"{count:,} images have a band that is neither a colour nor transparency, such as "
                "near infrared. It is left out: the network is given three bands."
            )
        if count := len(self.having(PAGES)):
            found.append(
                f"{count:,} files have several pages or frames, and only the first is read. "
                "To use the others, save each as an image of its own."
            )
        return found


def survey(
    source: Source, max_megapixels: float, threads: int, folder: Path | None, place: str
) -> Survey:
    """With a cache `folder`, the files are read again only after they have changed."""

    def chunk(number: int) -> np.ndarray:
        rows = range(number * _CHUNK, min(len(source), (number + 1) * _CHUNK))
        return np.array([_record(source, row, max_megapixels) for row in rows], _RECORD)

    def chunks() -> Iterator[np.ndarray]:
        count = math.ceil(len(source) / _CHUNK)
        made = in_parallel(chunk, count, threads=threads, chunk=1, label="reading")
        return (records.view(np.uint8) for records in made)

    def still_valid(entry: cache.Entry) -> bool:
        """A file can become readable with no change to it: a permission, a new codec."""
        unread = np.flatnonzero(entry.values.view(_RECORD)["flags"] & UNREAD).tolist()
        return all(_record(source, row, max_megapixels)[1] & UNREAD for row in unread)

    if folder and len(source):
        version = source.fingerprint(), float(max_megapixels), SURVEY_VERSION
        folder /= cache.entry_name("digests", place, *version)
    size = len(source) * _RECORD.itemsize
    entry = cache.open_or_hold(folder if size else None, chunks, size, still_valid)
    return Survey(entry.values.view(_RECORD).copy())


def _record(source: Source, row: int, max_megapixels: float) -> tuple[int, int, float, float]:
    with suppress(Unreadable), explained():
        if source.holds_pixels:
            pixels = np.ascontiguousarray(source.read(row, None, max_megapixels))
            return xxh3_64_intdigest(pixels.data, pixels.shape[0]), 0, 0, 0
        with source.open(row) as file:
            traits = _traits_of_file(file, max_megapixels)
            file.seek(0)
            digest: Any = hashlib.file_digest(file, xxh3_64)  # type: ignore[call-overload]
            return digest.intdigest(), *traits
    return xxh3_64_intdigest(ascii(source.name(row)).encode()), UNREAD, 0, 0


def _traits_of_file(file: BinaryIO, max_megapixels: float) -> tuple[int, float, float]:
    """Most images are JPEGs or plain PNGs, which their first bytes show."""
    start = file.read(41)
    is_plain_png = start.startswith(b"\x89PNG") and start[24:26] in (b"\x08\x00", b"\x08\x02")
    if start.startswith(b"\xff\xd8\xff") or (is_plain_png and start.endswith(b"IDAT")):
        return 0, 0, 0
    file.seek(0)
    return look_at(file, max_megapixels, _traits)


def _traits(image: Image.Image) -> tuple[int, float, float]:
    bands = getattr(image, "tag_v2", {}).get(_SAMPLES_PER_PIXEL, 0)
    flags = BANDS * (bands > len(image.getbands())) | SEE_THROUGH * ("transparency" in image.info)
    low = high = 0.0
    if (values := deep_values(image)) is not None:
        flags |= DEEP | FLOAT * (values.dtype.kind == "f")
        colours = values[..., :3] if values.ndim == 3 else values
        low, high = float(colours.min()), float(colours.max())
    if image.mode in ("RGBA", "LA"):
        flags |= _band_flags(np.asarray(image))
    return flags | PAGES * getattr(image, "is_animated", False), low, high


def _band_flags(pixels: np.ndarray) -> int:
    """Transparency is mostly all or nothing, or else it is what draws in black or in white."""
    colours, band = pixels[..., :-1], pixels[..., -1]
    opaque, clear = np.count_nonzero(band >= 250), np.count_nonzero(band <= 5)
    is_ink = clear < band.size and (colours.max() == 0 or colours.min() == 255)
    is_alpha = is_ink or (opaque and 2 * (opaque + clear) >= band.size)
    return FOURTH_BAND | SEE_THROUGH * bool(band.min() < 255) | MEASURED_BAND * (not is_alpha)
