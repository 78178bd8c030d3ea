"""Decoded images by row, from the cache or from the files. Both give the same pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import PIL

from stoker.console import say
from stoker.errors import SampleError
from stoker.images.decode import Unreadable
from stoker.images.sources import Source
from stoker.loading import cache
from stoker.loading.parallel import in_parallel
from stoker.loading.stages import stage
from stoker.loading.worker import working_on

DECODER_VERSION = 2  # Raise this when a change to decoding alters any pixel.
_NOTHING = np.empty((0, 0, 3), np.uint8)  # Holds the place of an unreadable image in the cache.


@dataclass
class Pixels:
    source: Source
    store_size: int | None
    max_megapixels: float
    entry: cache.Entry | None = None

    def take(self, rows: np.ndarray) -> np.ndarray | list[np.ndarray]:
        """NHWC if the cache knows that all images have one size, and otherwise a list of HWC."""
        with stage("read"):
            if self.entry and self.entry.rows > rows.max():
                return self.entry.take(rows)
            return [self[row] for row in rows]

    def __getitem__(self, row: int) -> np.ndarray:
        name = self.source.name(row)
        working_on(name)
        try:
            return self.entry[row] if self.entry and row < self.entry.rows else self._decode(row)
        except Unreadable as error:
            raise SampleError(
                f"{name} cannot be read: {error}. "
                "Replace it, or pass data.on_error=skip to go on without it."
            ) from error

    @property
    def cached(self) -> int:
        """The cache holds the first so many rows. A fixed part beats any other under shuffling."""
        return self.entry.rows if self.entry else 0

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def fill_cache(self, folder: Path, threads: int, where: str, budget: float = math.inf) -> None:
        """Open this source's cache entry, and first decode into it what fits, if need be."""
        decoder = self.store_size, float(self.max_megapixels), DECODER_VERSION, PIL.__version__

        def decode_all() -> Iterator[np.ndarray]:
            say("cache", f"decoding {len(self.source):,} images of {where}, once")
            return self._decode_from(0, threads)

        def still_valid(entry: cache.Entry) -> bool:
            room = min(budget, entry.nbytes + cache.disk_room(folder))
            is_cramped = entry.rows < len(self.source) and room > 2 * (
                entry.nbytes + self._typical_bytes
            )
            # A file can become readable with no change to it: a permission, a new codec.
            return not is_cramped and all(map(self._fault, entry.empty_rows()))

        self.entry = cache.open_or_build(
            folder / cache.entry_name("images", where, self.fingerprint, decoder, budget),
            decode_all,
            lambda: self._typical_bytes * len(self.source),
            still_valid,
            budget=budget,
        )

    def unreadable(self, threads: int, only_cached: bool = False) -> dict[int, str]:
        """The cause for each row that gives no image. This decodes all that is not cached."""
        rows = self.entry.empty_rows() if self.entry else []
        if not only_cached and self.cached < len(self.source):
            rest = enumerate(self._decode_from(self.cached, threads), self.cached)
            rows += [row for row, image in rest if not image.size]
        return {row: self._fault(row) or "it could not be read at first" for row in rows}

    def _decode_from(self, start: int, threads: int) -> Iterator[np.ndarray]:
        chunk = int(np.clip(4_000_000 // self._typical_bytes, 1, 256))
        count = len(self.source) - start
        return in_parallel(
            lambda n: self._try(start + n), count, threads=threads, chunk=chunk, label="decoding"
        )

    @cached_property
    def _typical_bytes(self) -> int:
        rows = range(0, len(self.source), max(1, len(self.source) // 16))
        return max(1, sum(self._try(row).nbytes for row in rows) // max(1, len(rows)))

    def _decode(self, row: int) -> np.ndarray:
        return self.source.read(row, self.store_size, self.max_megapixels)

    def _try(self, row: int) -> np.ndarray:
        try:
            return self._decode(row)
        except Unreadable:
            return _NOTHING

    def _fault(self, row: int) -> str | None:
        try:
            self._decode(row)
        except Unreadable as error:
            return str(error)
        return None
