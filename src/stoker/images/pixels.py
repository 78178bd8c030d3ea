"""Decoded images by row, from the cache or from the files. Both give the same pixels."""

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
from stoker.loading.stages import stage
from stoker.loading.worker import working_on

DECODER_VERSION = 1  # Raise this when a change to decoding alters any pixel.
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
            return self.entry.take(rows) if self.entry else [self[row] for row in rows]

    def __getitem__(self, row: int) -> np.ndarray:
        name = self.source.name(row)
        working_on(name)
        try:
            return self.entry[row] if self.entry else self._decode(row)
        except Unreadable as error:
            raise SampleError(
                f"{name} cannot be read: {error}. "
                "Replace it, or pass data.on_error=skip to go on without it."
            ) from error

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def fill_cache(self, folder: Path, threads: int, where: str) -> None:
        """Open this source's cache entry, and first decode everything into it if need be."""
        key = cache.fingerprint(
            self.fingerprint,
            (self.store_size, float(self.max_megapixels), DECODER_VERSION, PIL.__version__),
        )

        def decode_all() -> Iterator[np.ndarray]:
            say("cache", f"decoding {len(self.source):,} images of {where}, once")
            return self._decode_all(threads)

        self.entry = cache.open_or_build(
            folder / f"images-{key}",
            decode_all,
            lambda: self._typical_bytes * len(self.source),
            # A file can become readable with no change to it: a permission, a new codec.
            still_valid=lambda entry: all(map(self._fault, entry.empty_rows())),
        )

    def unreadable(self, threads: int) -> dict[int, str]:
        """The cause for each row that gives no image. With no cache, this decodes them all."""
        if self.entry:
            rows = self.entry.empty_rows()
        else:
            rows = [row for row, image in enumerate(self._decode_all(threads)) if not image.size]
        return {row: self._fault(row) or "it could not be read at first" for row in rows}

    def _decode_all(self, threads: int) -> Iterator[np.ndarray]:
        chunk = int(np.clip(4_000_000 // self._typical_bytes, 1, 256))
        count = len(self.source)
        return cache.in_parallel(self._try, count, threads=threads, chunk=chunk, label="decoding")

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
