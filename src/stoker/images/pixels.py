"""Decoded images by row, from the cache or from the files. Both give the same pixels."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import PIL

from stoker.console import say
from stoker.errors import SampleError, UserError
from stoker.images import tiles
from stoker.images.bands import as_levels
from stoker.images.compiled.one_pass import Located, check_image
from stoker.images.decode import AS_VIEWED, Unreadable
from stoker.images.depth import Levels
from stoker.images.sources import Source
from stoker.loading import cache
from stoker.loading.parallel import in_parallel
from stoker.loading.stages import stage
from stoker.loading.worker import working_on

DECODER_VERSION = 3  # Raise this when a change to decoding alters any pixel.
MAX_MEGAPIXELS = 120
StoreFormat = Literal["raw", "jpeg"]
# These hold the place of an unreadable image in the cache.
_NOTHING = {"raw": np.empty((0, 0, 3), np.uint8), "jpeg": np.empty(0, np.uint8)}


@dataclass
class Pixels:
    """A source's decoded images, from the cache where it holds them."""

    source: Source
    store_size: int | None
    max_megapixels: float
    entry: cache.Entry | None = None
    store_format: StoreFormat = "raw"
    levels: Levels = AS_VIEWED
    digest: str = ""  # Of the source's contents, by which the cache knows them.
    as_bytes: bool = False  # Whether images that are stored at full depth are given as 8-bit RGB.

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """NHWC if the cache knows that all images have one size, and otherwise a list of HWC."""
        with stage("read"):
            is_as_stored = self.store_format == "raw" and not self.as_bytes
            if self.entry and is_as_stored and self.cached > rows.max():
                return self.entry.take(rows)
            return [self[row] for row in rows]

    def locate(
        self, rows: np.ndarray, draw: Callable[[np.ndarray], np.ndarray], training: bool
    ) -> tuple[Located, np.ndarray]:
        """Where the pixels lie, and windows on them, which `draw` makes from the images' shapes.

        With a raw cache nothing is copied. Of the JPEG cache, training decodes only the windows.
        """
        is_raw = self.store_format == "raw"
        with stage("read"):
            found = (
                Located.in_cache(self.entry, rows) if self.entry and (is_raw or training) else None
            )
            if not found and (is_raw or not training):
                found, is_raw = Located.of(self.take(rows)), True
            found = found or _in_memory([self._stored(row) for row in rows])
        if is_raw:
            return found, draw(found.shapes)
        with stage("decode"), self._naming_damage(rows):
            tiled = tiles.Tiled.among(found)
            return tiled.under(draw(tiled.images.shapes))

    def __getitem__(self, row: int) -> np.ndarray:
        stored = self._stored(row)
        if not stored.size:
            return _NOTHING["raw"]
        if self.as_bytes:
            return np.rint(stored / 257).astype(np.uint8).repeat(3 // stored.shape[2], axis=2)
        if self.store_format == "raw":
            return stored
        with stage("decode"), self._naming_damage([row]):
            return tiles.Tiled.among(_in_memory([stored])).whole(0)

    def expected_bytes(self) -> int:
        """The size of the whole cache entry, going by a few images."""
        return self._typical_bytes * len(self.source)

    @property
    def cached(self) -> int:
        """The cache holds the first so many rows. A fixed part beats any other under shuffling."""
        return self.entry.rows if self.entry else 0

    @property
    def is_all_raw(self) -> bool:
        """Whether no image has to be decoded."""
        return self.store_format == "raw" and self.cached == len(self.source)

    def fill_cache(self, folder: Path, threads: int, where: str, budget: float = math.inf) -> None:
        """Open this source's cache entry, and first decode into it what fits, if need be."""
        decoder = self.store_size, float(self.max_megapixels), DECODER_VERSION, PIL.__version__
        encoder = [tiles.header()] if self.store_format == "jpeg" else []

        def decode_all() -> Iterator[np.ndarray]:
            say("cache", f"decoding {len(self.source):,} images of {where}, once")
            return self._decode_from(0, threads)

        def decode_rest(draft: cache.Entry) -> Iterator[np.ndarray] | None:
            if not still_holds(draft):
                return None
            left = len(self.source) - draft.rows
            say("cache", f"decoding the last {left:,} of {len(self.source):,} images of {where}")
            return self._decode_from(draft.rows, threads)

        def still_holds(entry: cache.Entry) -> bool:
            # A file can become readable with no change to it: a permission, a new codec.
            return all(map(self._fault, entry.empty_rows()))

        def still_valid(entry: cache.Entry) -> bool:
            room = min(budget, entry.nbytes + cache.disk_room(folder))
            is_cramped = entry.rows < len(self.source) and room > 2 * (
                entry.nbytes + self._typical_bytes
            )
            return not is_cramped and still_holds(entry)

        contents = self.digest, self.levels, decoder, budget, *encoder
        self.entry = cache.open_or_build(
            folder / cache.entry_name("images", where, *contents),
            decode_all,
            self.expected_bytes,
            still_valid,
            budget=budget,
            rest=decode_rest,
        )

    def unreadable(self, threads: int, only_cached: bool = False) -> dict[int, str]:
        """The cause for each row that gives no image. This decodes all that is not cached."""
        rows = self.entry.empty_rows() if self.entry else []
        if not only_cached and self.cached < len(self.source):
            rest = enumerate(self._decode_from(self.cached, threads), self.cached)
            rows += [row for row, image in rest if not image.size]
        return {row: self._fault(row) or "it could not be read at first" for row in rows}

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
        """An image in the form in which it is stored."""
        image = self.source.read(row, self.store_size, self.max_megapixels, self.levels)
        if self.levels.full_depth:  # A store of pixels gives bytes, whatever it is asked for.
            return image if image.dtype == np.uint16 else as_levels(image, None, self.levels)
        if self.store_format == "raw":
            return check_image(image)
        if max(image.shape) > tiles.MAX_SIDE:
            raise Unreadable(
                f"data.store_format=jpeg holds no side above {tiles.MAX_SIDE:,} pixels"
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


def _in_memory(stored: list[np.ndarray]) -> Located:
    """Tiled images, as `Located.in_cache` gives them."""
    return Located(np.array([(x.ctypes.data, len(x), 1) for x in stored], np.int64), stored)


def usual_store_size(image_size: int) -> int:
    """The shorter side that photos are reduced to, which leaves a crop some pixels to spare."""
    return round(image_size * 8 / 7)
