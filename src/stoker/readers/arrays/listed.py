"""From a split's arrays to the manifest's samples."""

from collections.abc import Iterator

import numpy as np

from stoker.hashing import digest_of, row_digests
from stoker.loading.cache_front import Cache, Key
from stoker.loading.stamps import stamp
from stoker.readers.arrays.files import StoredArray
from stoker.readers.arrays.targets import classes_in
from stoker.readers.part import Part

PIECE_BYTES = 64 << 20  # The digests of a smaller array are not worth keeping.


def part_of(array: StoredArray, targets: StoredArray | None, kind: str, cache: Cache) -> Part:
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
        digests=_digests(array, cache),
        further=further,
    )


def _digests(array: StoredArray, cache: Cache) -> np.ndarray:
    values = array.values

    def pieces() -> Iterator[np.ndarray]:
        step = max(1, PIECE_BYTES // values[0].nbytes)
        return (row_digests(values[start : start + step]) for start in range(0, len(values), step))

    version = stamp([array.path]) if values.nbytes > PIECE_BYTES else None
    return cache.open_small(
        Key("digests", str(array), version), pieces, 8 * len(values)
    ).values.copy()
