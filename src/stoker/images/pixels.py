"""Decoded images by index, from the cache or from the files. Both give the same pixels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import PIL

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry, disk_room
from stoker.core.console import log, say, size
from stoker.core.errors import SampleError, UserError
from stoker.core.hashing import hash_of
from stoker.core.host import local_ranks
from stoker.core.parallel import in_parallel, stage, working_on
from stoker.images import tiles
from stoker.images.bands import as_levels
from stoker.images.compiled.calls import Drawn, ImagePointers, check_image
from stoker.images.compiled.instructions import Op
from stoker.images.decode import AS_VIEWED, Unreadable, explained
from stoker.images.depth import Channels, PixelFormat
from stoker.images.sources import Source
from stoker.images.survey import Hashing, ImageStats, survey

DECODER_VERSION = 3  # Raise this when a change to decoding alters any pixel.
MAX_MEGAPIXELS = 120
StoreFormat = Literal["raw", "jpeg"]
# The placeholders for an unreadable image in the cache.
_NOTHING = {"raw": np.empty((0, 0, 3), np.uint8), "jpeg": np.empty(0, np.uint8)}


@dataclass
class Pixels:
    """The decoded images of a source. They come from the cache if it contains them."""

    source: Source
    store_size: int | None
    max_megapixels: float
    entry: Entry | None = None
    store_format: StoreFormat = "raw"
    levels: PixelFormat = AS_VIEWED
    survey: ImageStats | None = None  # The content hash and the format of each image.
    # A value that changes whenever the contents of the files change.
    version: str | None = None
    has_warned: bool = False  # Whether the user was told that the cache exceeds the RAM.
    as_bytes: bool = False  # Whether images that are stored at full depth are given as 8-bit RGB.

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """Return an NHWC array if all cached images have one size, or else a list of HWC arrays."""
        with stage("read"):
            is_as_stored = self.store_format == "raw" and not self.as_bytes
            if self.entry and is_as_stored and self.cached > rows.max():
                return self.entry.take(rows)
            return [self[row] for row in rows]

    def drawn(
        self, rows: np.ndarray, draw: Callable[[ImagePointers], Drawn], training: bool
    ) -> tuple[Drawn, Drawn]:
        """Locate some images in memory, and call `draw` to sample their augmentation.

        With a raw cache, no pixel is copied. With the JPEG cache, training decodes only the regions
        that the instructions read.

        Returns:
            The instructions for the whole images, and those for the pixels that were decoded.
        """
        is_raw = self.store_format == "raw"
        with stage("read"):
            is_in_place = self.entry and (is_raw or training)
            found = ImagePointers.in_cache(self.entry, rows) if self.entry and is_in_place else None
            if not found and (is_raw or not training):
                found, is_raw = ImagePointers.of(self.take(rows)), True
            found = found or ImagePointers.of_arrays([self._stored(row) for row in rows])
        if is_raw:
            return (whole := draw(found)), whole
        with stage("decode"), self._naming_damage(rows):
            tiled = tiles.Tiled.among(found)
            steps = (whole := draw(tiled.images)).steps.copy()
            first, boxes = steps[:, 0], np.zeros((len(rows), 4), np.int64)
            boxes[:, 2:], is_cut = tiled.images.shapes, first["op"] == Op.RESIZE
            for column, name in enumerate(("top", "left", "rows", "columns")):
                np.copyto(boxes[:, column], first[name], where=is_cut)
            first["top"] -= boxes[:, 0]
            first["left"] -= boxes[:, 1]
            return whole, Drawn(steps, tiled.decode_tiles(boxes))

    def __getitem__(self, row: int) -> np.ndarray:
        stored = self._stored(row)
        if not stored.size:
            return _NOTHING["raw"]
        if self.as_bytes:
            return np.rint(stored / 257).astype(np.uint8).repeat(3 // stored.shape[2], axis=2)
        if self.store_format == "raw":
            return stored
        with stage("decode"), self._naming_damage([row]):
            return tiles.Tiled.among(ImagePointers.of_arrays([stored])).whole(0)

    def expected_bytes(self) -> int:
        """Estimate the size of the whole cache entry from a few images."""
        return self._typical_bytes * len(self.source)

    @property
    def cached(self) -> int:
        """The number of cached images, which are always the first images of the source.

        With shuffled epochs, no eviction policy has a better hit rate than a fixed subset.
        """
        return self.entry.rows if self.entry else 0

    @property
    def is_all_raw(self) -> bool:
        """True if every image is cached raw, so that none has to be decoded."""
        return self.store_format == "raw" and self.cached == len(self.source)

    def frames(self, cache: Cache) -> np.ndarray:
        """Return the height, width and EXIF orientation of each file, or zeros for a bad file."""
        assert self.survey

        def frame(row: int) -> tuple[int, int, int]:
            with suppress(Unreadable), explained():
                return self.source.frame(row, self.levels)
            return 0, 0, 0

        def read() -> Iterator[np.ndarray]:
            options: dict[str, Any] = {
                "threads": cache.threads,
                "chunk": 64,
                "label": "reading sizes",
            }
            yield np.array([*in_parallel(frame, len(self.source), **options)], np.int32)

        key = Key("frames", self.source.place, hash_of(self.survey.digests))
        return cache.open_small(key, read, 12 * len(self.source))[0]

    def take_survey(self, cache: Cache, asked: PixelFormat | Channels) -> None:
        """Set `survey` and `version`. `asked` is a checkpoint's format, or `data.channels`.

        On a first run over plain photos, the cache is filled in the same pass, so that each file is
        read once.
        """
        source, hashing = self.source, Hashing(self.source)
        stamp = source.fingerprint() if cache.is_on else None
        is_usual = asked in ("auto", 3, AS_VIEWED) and not source.holds_pixels
        is_first = is_usual and stamp and not cache.has_any("digests", source.place)
        if is_first and hashing.seems_plain():
            trial = replace(self, source=hashing, version=stamp)
            trial.fill_cache(cache)
            cache.disk_left += trial.entry.nbytes if trial.entry else 0
            self.has_warned = trial.has_warned
        self.survey = survey(source, self.max_megapixels, cache, asked, stamp, hashing.digests)
        self.version = contents = hash_of(self.survey.digests)
        if stamp:
            # Files that were only touched or copied keep their first stamp, and so their cache.
            key = Key("stamp", source.place, contents)
            self.version = cache.open_small(
                key, lambda: iter(()), notes={"first": stamp}
            ).notes.get("first", contents)

    def fill_cache(self, cache: Cache) -> None:
        """Open this source's cache entry. If there is none, decode as many images as fit."""
        threads, where, budget = cache.threads, self.source.place, cache.disk_left
        decoder = self.store_size, float(self.max_megapixels), DECODER_VERSION, PIL.__version__
        encoder = [tiles.header()] if self.store_format == "jpeg" else []

        def decode_all() -> Iterator[np.ndarray]:
            # Decoding may take hours, so warn before it starts.
            self._warn_if_beyond_ram(cache, min(self.expected_bytes(), budget))
            say("cache", f"decoding {len(self.source):,} images of {where}, once")
            return self._decode_from(0, threads)

        def decode_rest(draft: Entry) -> Iterator[np.ndarray] | None:
            if not still_holds(draft):
                return None
            left = len(self.source) - draft.rows
            say("cache", f"decoding the last {left:,} of {len(self.source):,} images of {where}")
            return self._decode_from(draft.rows, threads)

        def still_holds(entry: Entry) -> bool:
            # An unchanged file can become readable, through a new permission or codec.
            return all(map(self._fault, entry.empty_rows()))

        def still_valid(entry: Entry) -> bool:
            room = min(budget, entry.nbytes + disk_room(cache.folder))
            is_cramped = entry.rows < len(self.source) and room > 2 * (
                entry.nbytes + self._typical_bytes
            )
            return not is_cramped and still_holds(entry)

        version = self.version, self.levels, decoder, budget, *encoder
        self.entry = cache.open_on_disk(
            Key("images", where, version),
            decode_all,
            self.expected_bytes,
            "Decoding in every epoch",
            still_valid=still_valid,
            budget=budget,
            rest=decode_rest,
        )
        if self.entry is None:
            return
        cache.disk_left -= self.entry.nbytes
        self._warn_if_beyond_ram(cache, self.entry.nbytes)
        # A budget that the user has set needs no warning.
        if (
            self.cached < len(self.source)
            and self.entry.nbytes + 2 * self._typical_bytes < budget / 2
        ):
            log.warning(
                f"{cache.folder} has room for {self.cached / len(self.source):.0%} of the images "
                f"of {where}, so the rest are decoded in every epoch. See data.cache_dir and "
                "data.store_size."
            )

    def unreadable(self, threads: int, is_thorough: bool) -> dict[int, str]:
        """Return the error message for each image that cannot be decoded.

        Images that are not in the cache are tried only if `is_thorough` is True.
        """
        rows = self.entry.empty_rows() if self.entry else []
        if is_thorough and self.cached < len(self.source):
            if "_bad_uncached" not in vars(self):
                rest = enumerate(self._decode_from(self.cached, threads), self.cached)
                self._bad_uncached = [row for row, image in rest if not image.size]
            rows += self._bad_uncached
        return {row: self._fault(row) or "it could not be read at first" for row in rows}

    def _warn_if_beyond_ram(self, cache: Cache, needed: float) -> None:
        # The ranks share one mapped file.
        ram = cache.host.spare_ram * local_ranks()
        if self.store_format == "raw" and needed > ram and not self.has_warned:
            self.has_warned = True
            log.warning(
                f"The cache takes about {size(needed)}, and {size(ram)} of RAM is free, so every "
                "epoch will read from the disk. With data.store_format=jpeg it takes about a ninth."
            )

    def _decode_from(self, start: int, threads: int) -> Iterator[np.ndarray]:
        budget = 4_000_000 if self.store_format == "raw" else 400_000
        chunk = int(np.clip(budget // self._typical_bytes, 1, 256))
        count = len(self.source) - start
        return in_parallel(
            lambda n: self._try(start + n), count, threads=threads, chunk=chunk, label="decoding"
        )

    @cached_property
    def _typical_bytes(self) -> int:
        rows = range(0, len(self.source), max(1, len(self.source) // 16))
        return max(1, sum(self._try(row).nbytes for row in rows) // max(1, len(rows)))

    def _stored(self, row: int) -> np.ndarray:
        name = self.source.name(row)
        working_on(name)
        try:
            return self.entry[row] if self.entry and row < self.entry.rows else self._decode(row)
        except Unreadable as error:
            raise SampleError(
                f"{name} cannot be read: {error}. "
                "Replace it, or pass data.on_error=skip to go on without it."
            ) from error

    @contextmanager
    def _naming_damage(self, rows: np.ndarray | list[int]) -> Iterator[None]:
        try:
            yield
        except tiles.Damaged as damage:
            raise UserError(
                f"The cache's copy of {self.source.name(rows[damage.args[0]])} is damaged. Delete "
                f"{self.entry and self.entry.folder}, and the next run builds it again."
            ) from None

    def _decode(self, row: int) -> np.ndarray:
        """Decode an image into the format in which the cache stores it."""
        image = self.source.read(row, self.store_size, self.max_megapixels, self.levels)
        # A source that stores pixels returns uint8, whatever format it is asked for.
        if self.levels.full_depth:
            return image if image.dtype == np.uint16 else as_levels(image, None, self.levels)
        if self.store_format == "raw":
            return check_image(image)
        if max(image.shape) > tiles.MAX_SIDE:
            raise Unreadable(
                f"data.store_format=jpeg cannot store a side above {tiles.MAX_SIDE:,} pixels"
            )
        return tiles.tiled(check_image(image))

    def _try(self, row: int) -> np.ndarray:
        try:
            return self._decode(row)
        except Unreadable:
            return _NOTHING[self.store_format].astype(
                np.uint16 if self.levels.full_depth else np.uint8
            )

    def _fault(self, row: int) -> str | None:
        try:
            self._decode(row)
        except Unreadable as error:
            return str(error)
        return None


def usual_store_size(image_size: int | Sequence[int]) -> int:
    """Return the default shorter side of cached photos, which leaves a margin for cropping."""
    return round(int(np.max(image_size)) * 8 / 7)
