"""From a split's arrays to the manifest's samples."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.loading import cache
from stoker.loading.stamps import stamp
from stoker.readers.arrays.files import StoredArray
from stoker.readers.arrays.targets import classes_in
from stoker.readers.part import Part
from stoker.samples.digests import digest_of, row_digests

PIECE_BYTES = 64 << 20  # The digests of a smaller array are not worth keeping.


def part_of(
    array: StoredArray, targets: StoredArray | None, kind: str, cache_dir: Path | None
) -> Part:
    """Tags and values stay in their arrays, so every sample that has any has the same label."""
    codes, labels = np.zeros(len(array.values), np.int32), ["a value" if targets else ""]
    further = ""
    if targets and kind == "classes":
        codes, labels = classes_in(targets)
    elif targets:
        further = digest_of(targets.values)
    return Part(
        where=str(array),
        codes=codes,
        labels=labels,
        name=lambda row: f"{array}, row {row}",
        digests=_digests(array, cache_dir),
        further=further,
    )


def places_of(values: np.ndarray) -> np.ndarray:
    """A checkpoint of format 2 knows a row by its number in an array like this one."""
    spread = values[:: max(1, len(values) // 64)].tobytes()
    return np.arange(len(values), dtype=np.uint64) + (xxh3_64_intdigest(spread, len(values)) >> 1)


def _digests(array: StoredArray, cache_dir: Path | None) -> np.ndarray:
    values, folder = array.values, None

    def pieces() -> Iterator[np.ndarray]:
        step = max(1, PIECE_BYTES // values[0].nbytes)
        return (row_digests(values[start : start + step]) for start in range(0, len(values), step))

    if cache_dir and values.nbytes > PIECE_BYTES:
        folder = cache_dir / cache.entry_name("digests", str(array), stamp([array.path]))
    return cache.open_or_hold(folder, pieces, 8 * len(values)).values.copy()
